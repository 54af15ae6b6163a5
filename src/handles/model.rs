//! Models: weights, gradients and optimizer state under one handle.

use std::fmt;
use std::fs::File;
use std::marker::PhantomData;
use std::path::Path;

use tch::{CModule, COptimizer, Device};
use torcharena_core::budget::Budget;
use torcharena_core::scope::{Owner, Plain, paying_with};
use torcharena_torch::tensor::Native;

use super::escape::{Destination, Handles};
use super::layer::Weights;
use super::{Error, Layer, Result, Scope, Tensor, no_grad};

/// How [`Model::step`] updates the weights.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    /// `torch.optim.SGD`
    Sgd {
        /// The size of a step.
        learning_rate: f64,
        /// Zero for none.
        momentum: f64,
    },
    /// `torch.optim.AdamW`, which with no decay is `torch.optim.Adam`.
    Adam {
        /// The size of a step.
        learning_rate: f64,
        /// Zero for none.
        weight_decay: f64,
    },
}

pub(super) enum Network {
    Script(CModule),
    Layers(Layer),
}

pub(super) struct Parts {
    pub(super) network: Network,
    pub(super) weights: Weights,
    pub(super) optimizer: Option<COptimizer>,
    is_training: bool,
    /// Pays for the weights and the optimizer's state, whichever scope is current.
    budget: Budget,
}

impl Plain for Parts {}

/// The one handle on a network. Closing it frees its weights, gradients and optimizer state.
///
/// It starts in evaluation mode.
pub struct Model<'scope> {
    pub(super) owner: Owner<Parts>,
    _scope: PhantomData<&'scope ()>,
}

impl<'scope> Scope<'scope, '_> {
    /// A model with fresh weights.
    pub fn model(&self, layer: Layer) -> Result<Model<'scope>> {
        self.build_model(|| {
            let mut weights = Weights::new();
            layer.initialise("", &mut weights)?;
            Ok((Network::Layers(layer), weights))
        })
    }

    /// Loads a file that `torch.jit.save` wrote, onto the CPU. Such a file can run code.
    pub fn load_torchscript(&self, path: impl AsRef<Path>) -> Result<Model<'scope>> {
        let path = readable(path.as_ref())?;
        let load = || {
            let mut module = CModule::load_on_device(path, Device::Cpu)?;
            module.f_set_eval()?;
            let weights = module.named_parameters()?.into_iter().collect();
            Ok((Network::Script(module), weights))
        };
        self.build_model(load)
            .map_err(|error| error.in_file(path, "it is not a whole TorchScript file"))
    }

    fn build_model(
        &self,
        build: impl FnOnce() -> Result<(Network, Weights)>,
    ) -> Result<Model<'scope>> {
        let budget = Budget::open(Some(&self.region.ledger.budget), None, None);
        let (network, weights) = paying_with(&budget, build)?;
        let parts = Parts { network, weights, optimizer: None, is_training: false, budget };
        Ok(Model { owner: Owner::new(parts, Some(self.region.clone())), _scope: PhantomData })
    }
}

impl<'scope> Model<'scope> {
    /// Runs the network. The output belongs to the scope of the input.
    pub fn forward<'input>(&self, input: &Tensor<'input>) -> Result<Tensor<'input>> {
        let parts = &*self.owner;
        match &parts.network {
            Network::Script(module) => Ok(input.sibling(module.forward_ts(&[&input.owner.raw])?)),
            Network::Layers(layer) => layer.forward("", &parts.weights, parts.is_training, input),
        }
    }

    /// Switches dropout and batch normalisation between training and evaluation.
    pub fn set_training(&mut self, is_training: bool) -> Result<()> {
        match &mut self.owner.network {
            Network::Script(module) if is_training => module.f_set_train()?,
            Network::Script(module) => module.f_set_eval()?,
            Network::Layers(_) => {}
        }
        self.owner.is_training = is_training;
        Ok(())
    }

    /// Chooses the optimizer, and drops the state of any earlier one.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        let mut made = match optimizer {
            Optimizer::Sgd { learning_rate, momentum } => {
                COptimizer::sgd(learning_rate, momentum, 0.0, 0.0, false)?
            }
            Optimizer::Adam { learning_rate, weight_decay } => {
                COptimizer::adamw(learning_rate, 0.9, 0.999, weight_decay, 1e-8, false)?
            }
        };
        for weight in self.owner.weights.values() {
            if Native::from(weight).facts().requires_grad {
                made.add_parameters(weight, 0)?;
            }
        }
        self.owner.optimizer = Some(made);
        Ok(())
    }

    /// Changes the learning rate, and keeps the optimizer's state.
    pub fn set_learning_rate(&mut self, learning_rate: f64) -> Result<()> {
        let optimizer = self.owner.optimizer.as_mut().ok_or_else(no_optimizer)?;
        Ok(optimizer.set_learning_rate(learning_rate)?)
    }

    /// Updates the weights from the gradients that [`Tensor::backward`] left, then frees those.
    ///
    /// State that the optimizer makes on the way belongs to the model, not to the current scope.
    pub fn step(&mut self) -> Result<()> {
        let optimizer = self.owner.optimizer.as_ref().ok_or_else(no_optimizer)?;
        paying_with(&self.owner.budget, || optimizer.step())?;
        Ok(optimizer.zero_grad()?)
    }

    /// A handle on a parameter or buffer. It shares the model's memory, and keeps that alive.
    pub fn weight(&self, name: &str) -> Option<Tensor<'scope>> {
        let weight = self.owner.weights.get(name)?;
        Some(Tensor::new(Native::from(weight).share(), self.owner.region()))
    }

    /// The names of the weights, in alphabetical order. For TorchScript, of the parameters only.
    pub fn weight_names(&self) -> impl Iterator<Item = &str> {
        self.owner.weights.keys().map(String::as_str)
    }

    /// Reads every weight from a safetensors file. If one is missing or has another shape,
    /// none is changed. Other entries in the file are ignored.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let path = readable(path.as_ref())?;
        let stored = tch::Tensor::read_safetensors(path).map_err(|error| {
            Error::from(error).in_file(path, "it is not a whole safetensors file")
        })?;
        let stored: Weights = stored.into_iter().collect();
        let shape = |tensor: &tch::Tensor| {
            Native::from(tensor).facts().shape().map(Vec::from).unwrap_or_default()
        };
        for (name, weight) in &self.owner.weights {
            let needed = shape(weight);
            let reason = match stored.get(name).map(shape) {
                None => format!("it has no weight named {name}"),
                Some(found) if found == needed => continue,
                Some(found) => {
                    format!("{name} has the shape {found:?}, but the model needs {needed:?}")
                }
            };
            return Err(Error::File { path: path.into(), reason });
        }
        let mut weights = self.owner.weights.iter_mut();
        Ok(no_grad(|| weights.try_for_each(|(name, weight)| weight.f_copy_(&stored[name])))?)
    }

    /// Writes every weight to a safetensors file.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        let plain = |(name, weight): (&String, &tch::Tensor)| {
            Ok((name.clone(), weight.f_detach()?.f_contiguous()?))
        };
        let weights = self.owner.weights.iter().map(plain).collect::<Result<Vec<_>>>()?;
        tch::Tensor::write_safetensors(&weights, &path)
            .map_err(|error| Error::from(error).in_file(path.as_ref(), "cannot write it"))
    }

    /// Frees it now, as dropping it does.
    pub fn close(self) {
        self.owner.release();
    }
}

impl<'scope> Handles<'scope> for Model<'scope> {
    type In<'target> = Model<'target>;

    fn move_to<'target>(mut self, destination: &Destination) -> Model<'target> {
        destination.receive(&mut self.owner);
        // State that is made from now on must count where the model has gone.
        let region = self.owner.region();
        self.owner.budget = Budget::open(region.as_ref().map(|it| &it.ledger.budget), None, None);
        Model { owner: self.owner, _scope: PhantomData }
    }
}

impl fmt::Debug for Model<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Model({} weights)", self.owner.weights.len())
    }
}

fn no_optimizer() -> Error {
    Error::Invalid("the model has no optimizer; call set_optimizer first".into())
}

/// Tells a missing file from a damaged one, which libtorch's own messages do not.
fn readable(path: &Path) -> Result<&Path> {
    let reason = match File::open(path).and_then(|file| file.metadata()) {
        Ok(metadata) if !metadata.is_dir() => return Ok(path),
        Ok(_) => "it is a folder".into(),
        Err(error) => error.to_string(),
    };
    Err(Error::File { path: path.into(), reason })
}
