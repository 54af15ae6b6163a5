//! Descriptions of networks. They hold no tensors: a [`Model`](super::Model) makes those.

use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use tch::{Device, Kind};

use super::{Error, Result, Tensor};

type Function = dyn for<'scope> Fn(&Tensor<'scope>) -> Result<Tensor<'scope>>;
type SyncFunction = dyn for<'scope> Fn(&Tensor<'scope>) -> Result<Tensor<'scope>> + Send + Sync;

/// Parameters and buffers, by the names that PyTorch's `state_dict` would give them.
pub(super) type Weights = BTreeMap<String, tch::Tensor>;

/// A layer, or a network of them. Weights are named and initialised as in PyTorch.
#[derive(Clone)]
pub struct Layer(Structure);

#[derive(Clone)]
enum Structure {
    Linear { inputs: i64, outputs: i64, bias: bool },
    Conv2d { inputs: i64, outputs: i64, size: i64, stride: i64, padding: i64, bias: bool },
    BatchNorm(i64),
    LayerNorm(i64),
    Embedding { count: i64, width: i64 },
    Dropout(f64),
    Function(Rc<Function>),
    SyncFunction(Arc<SyncFunction>),
    Sequence(Vec<(String, Layer)>),
    Sum(Box<[Layer; 2]>),
}

impl Layer {
    /// `nn.Linear`
    pub fn linear(inputs: i64, outputs: i64, bias: bool) -> Self {
        Self(Structure::Linear { inputs, outputs, bias })
    }

    /// `nn.Conv2d`, with a square kernel.
    pub fn conv2d(
        inputs: i64,
        outputs: i64,
        size: i64,
        stride: i64,
        padding: i64,
        bias: bool,
    ) -> Self {
        Self(Structure::Conv2d { inputs, outputs, size, stride, padding, bias })
    }

    /// `nn.BatchNorm1d` and `nn.BatchNorm2d`
    pub fn batch_norm(channels: i64) -> Self {
        Self(Structure::BatchNorm(channels))
    }

    /// `nn.LayerNorm`, over the last dimension.
    pub fn layer_norm(width: i64) -> Self {
        Self(Structure::LayerNorm(width))
    }

    /// `nn.Embedding`
    pub fn embedding(count: i64, width: i64) -> Self {
        Self(Structure::Embedding { count, width })
    }

    /// `nn.Dropout`
    pub fn dropout(share: f64) -> Self {
        Self(Structure::Dropout(share))
    }

    /// A layer without weights, such as `Layer::function(|x| x.relu())`.
    pub fn function(
        function: impl for<'scope> Fn(&Tensor<'scope>) -> Result<Tensor<'scope>> + 'static,
    ) -> Self {
        Self(Structure::Function(Rc::new(function)))
    }

    /// As [`function`](Self::function), for a model that threads will [share](super::Model::share).
    pub fn sync_function(
        function: impl for<'scope> Fn(&Tensor<'scope>) -> Result<Tensor<'scope>> + Send + Sync + 'static,
    ) -> Self {
        Self(Structure::SyncFunction(Arc::new(function)))
    }

    /// One layer after another. Each name goes before those of its layer's weights, unless it is
    /// empty. With no layers it is the identity.
    pub fn sequence<Name: Into<String>>(layers: impl IntoIterator<Item = (Name, Layer)>) -> Self {
        let layers = layers.into_iter().map(|(name, layer)| (name.into(), layer));
        Self(Structure::Sequence(layers.collect()))
    }

    /// `body(x) + x`, or `body(x) + shortcut(x)`.
    pub fn residual(body: Layer, shortcut: Option<Layer>) -> Self {
        let identity = Self(Structure::Sequence(Vec::new()));
        Self(Structure::Sum(Box::new([body, shortcut.unwrap_or(identity)])))
    }

    /// Whether any part of it is neither `Send` nor `Sync`.
    pub(super) fn is_thread_bound(&self) -> bool {
        match &self.0 {
            Structure::Function(_) => true,
            Structure::Sequence(layers) => layers.iter().any(|(_, layer)| layer.is_thread_bound()),
            Structure::Sum(layers) => layers.iter().any(Self::is_thread_bound),
            Structure::Linear { .. }
            | Structure::Conv2d { .. }
            | Structure::BatchNorm(_)
            | Structure::LayerNorm(_)
            | Structure::Embedding { .. }
            | Structure::Dropout(_)
            | Structure::SyncFunction(_) => false,
        }
    }

    pub(super) fn initialise(&self, prefix: &str, weights: &mut Weights) -> Result<()> {
        const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);
        let mut add = |name: &str, tensor: tch::Tensor| {
            let tensor = tensor.f_set_requires_grad(!name.starts_with("running_"))?;
            let name = format!("{prefix}{name}");
            if weights.insert(name.clone(), tensor).is_some() {
                return Err(Error::Invalid(format!("two layers have a weight named {name}")));
            }
            Ok(())
        };
        let mut add_uniform = |shape: &[i64], has_bias: bool| {
            let bound =
                shape[1..].iter().map(|&size| size as f64).product::<f64>().max(1.0).sqrt().recip();
            let uniform = |shape| tch::Tensor::f_empty(shape, FLOAT)?.f_uniform_(-bound, bound);
            add("weight", uniform(shape)?)?;
            if has_bias { add("bias", uniform(&shape[..1])?) } else { Ok(()) }
        };
        match self.0 {
            Structure::Linear { inputs, outputs, bias } => add_uniform(&[outputs, inputs], bias),
            Structure::Conv2d { inputs, outputs, size, bias, .. } => {
                add_uniform(&[outputs, inputs, size, size], bias)
            }
            Structure::BatchNorm(width) | Structure::LayerNorm(width) => {
                let all =
                    [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)];
                let count = if matches!(self.0, Structure::BatchNorm(_)) { 4 } else { 2 };
                all[..count].iter().try_for_each(|&(name, value)| {
                    add(name, tch::Tensor::f_full([width], value, FLOAT)?)
                })
            }
            Structure::Embedding { count, width } => {
                add("weight", tch::Tensor::f_randn([count, width], FLOAT)?)
            }
            Structure::Dropout(_) | Structure::Function(_) | Structure::SyncFunction(_) => Ok(()),
            Structure::Sequence(ref layers) => layers
                .iter()
                .try_for_each(|(name, layer)| layer.initialise(&join(prefix, name), weights)),
            Structure::Sum(ref layers) => {
                layers.iter().try_for_each(|layer| layer.initialise(prefix, weights))
            }
        }
    }

    pub(super) fn forward<'scope>(
        &self,
        prefix: &str,
        weights: &Weights,
        is_training: bool,
        input: &Tensor<'scope>,
    ) -> Result<Tensor<'scope>> {
        let get = |name: &str| weights.get(&format!("{prefix}{name}"));
        let (x, weight) = (&input.owner.raw, || &weights[&format!("{prefix}weight")]);
        let output = match self.0 {
            Structure::Linear { .. } => x.f_linear(weight(), get("bias")),
            Structure::Conv2d { stride, padding, .. } => {
                x.f_conv2d(weight(), get("bias"), [stride; 2], [padding; 2], [1; 2], 1)
            }
            Structure::BatchNorm(_) => {
                let (scale, shift) = (get("weight"), get("bias"));
                let (mean, variance) = (get("running_mean"), get("running_var"));
                x.f_batch_norm(scale, shift, mean, variance, is_training, 0.1, 1e-5, false)
            }
            Structure::LayerNorm(width) => {
                x.f_layer_norm([width], get("weight"), get("bias"), 1e-5, false)
            }
            Structure::Embedding { .. } => tch::Tensor::f_embedding(weight(), x, -1, false, false),
            Structure::Dropout(share) => x.f_dropout(share, is_training),
            Structure::Function(ref function) => return function(input),
            Structure::SyncFunction(ref function) => return function(input),
            Structure::Sequence(ref layers) => {
                let start = input.sibling(input.native().share());
                return layers.iter().try_fold(start, |x, (name, layer)| {
                    layer.forward(&join(prefix, name), weights, is_training, &x)
                });
            }
            Structure::Sum(ref layers) => {
                let branch =
                    |index: usize| layers[index].forward(prefix, weights, is_training, input);
                return branch(0)?.add(&branch(1)?);
            }
        };
        match output.map_err(Error::from) {
            Err(Error::Torch(message)) if !prefix.is_empty() => {
                Err(Error::Torch(format!("in layer {}: {message}", prefix.trim_end_matches('.'))))
            }
            output => Ok(input.sibling(output?)),
        }
    }
}

fn join(prefix: &str, name: &str) -> String {
    if name.is_empty() { prefix.into() } else { format!("{prefix}{name}.") }
}

impl fmt::Debug for Layer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Layer").finish_non_exhaustive()
    }
}
