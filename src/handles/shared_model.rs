//! A model that threads borrow, and that closes after the last of them.

use std::fmt;

use rustc_hash::{FxHashMap, FxHashSet};
use tch::COptimizer;
use torcharena_core::scope::{Lender, Loan, Owner, Plain};
use torcharena_torch::tensor::Native;

use super::layer::Weights;
use super::model::{Network, Parts};
use super::{Error, Model, Result, Tensor};

/// A network that nothing changes any more.
struct Frozen {
    network: Network,
    weights: Weights,
}

// SAFETY: `Model::share` has checked that no layer is bound to a thread, and that no handle or
// graph refers to a weight. tch's tensors and modules are `Send`.
unsafe impl Send for Frozen {}
// SAFETY: as above. In evaluation mode and without gradients, a forward pass only reads the
// weights.
unsafe impl Sync for Frozen {}

impl Plain for Frozen {}

/// The one owner of a model that any thread may [borrow](Self::borrow). It is `Send` and `Sync`.
///
/// Closing, dropping or replacing it never waits. The model is freed when its last borrow ends.
pub struct SharedModel(Lender<Frozen>);

/// Keeps one version of a [`SharedModel`] open. It can run that model, and cannot change it.
pub struct BorrowedModel(Loan<Frozen>);

/// A model that threads cannot share as it is.
#[derive(Debug, thiserror::Error)]
#[error("this model cannot be shared between threads: {reason}")]
pub struct Unshareable<'scope> {
    /// The model, which is still the caller's.
    pub model: Model<'scope>,
    reason: String,
}

impl From<Unshareable<'_>> for Error {
    fn from(unshareable: Unshareable<'_>) -> Self {
        Self::Invalid(unshareable.to_string())
    }
}

impl<'scope> Model<'scope> {
    /// Takes the model out of every scope and limit, for inference on any thread.
    ///
    /// It goes into evaluation mode, its weights stop requiring gradients, and its gradients and
    /// optimizer are dropped. This fails if it has a [`Layer::function`](super::Layer::function),
    /// or while a handle or a graph refers to one of its weights.
    pub fn share(mut self) -> Result<SharedModel, Unshareable<'scope>> {
        if let Err(error) = self.check_is_shareable().and_then(|()| self.freeze()) {
            return Err(Unshareable { model: self, reason: error.to_string() });
        }
        let Parts { network, weights, .. } = self.owner.into_inner();
        Ok(SharedModel(Lender::new(Frozen { network, weights })))
    }

    fn check_is_shareable(&self) -> Result<()> {
        let parts = &*self.owner;
        if matches!(&parts.network, Network::Layers(layer) if layer.is_thread_bound()) {
            let reason = "it has a Layer::function; use Layer::sync_function";
            return Err(Error::Invalid(reason.into()));
        }
        // The model's own handles are counted for each name, since a tied weight has several.
        let mut own_handles = FxHashMap::<usize, usize>::default();
        let mut own_tensors = FxHashMap::<usize, FxHashSet<usize>>::default();
        for facts in parts.weights.values().map(|weight| Native::from(weight).facts()) {
            own_tensors.entry(facts.storage).or_default().insert(facts.id);
            let in_script = matches!(parts.network, Network::Script(_));
            let in_optimizer = parts.optimizer.is_some() && facts.requires_grad;
            *own_handles.entry(facts.id).or_default() +=
                1 + usize::from(in_script) + usize::from(in_optimizer);
        }
        for (name, weight) in &parts.weights {
            let facts = Native::from(weight).facts();
            if facts.other_users() >= own_handles[&facts.id]
                || facts.storage_users > own_tensors[&facts.storage].len()
            {
                return Err(Error::Invalid(format!("a handle or a graph still refers to {name}")));
            }
        }
        Ok(())
    }

    fn freeze(&mut self) -> Result<()> {
        self.set_training(false)?;
        // tch frees gradients only through an optimizer.
        let mut all = COptimizer::sgd(0.0, 0.0, 0.0, 0.0, false)?;
        for weight in self.owner.weights.values() {
            all.add_parameters(&weight.f_set_requires_grad(false)?, 0)?;
        }
        Ok(all.zero_grad()?)
    }
}

impl SharedModel {
    /// The current model, which stays open for as long as the result lives.
    pub fn borrow(&self) -> BorrowedModel {
        BorrowedModel(self.0.lend().expect("only `close` takes the model, and it consumes `self`"))
    }

    /// Later borrows get the model of `new`.
    pub fn replace(&self, new: Self) {
        self.0.replace(new.0).and_then(Loan::end).map(Owner::release);
    }

    /// Frees the model after its last borrow, as dropping this does.
    pub fn close(self) {
        self.0.take().and_then(Loan::end).map(Owner::release);
    }
}

impl BorrowedModel {
    /// Runs the network. The output belongs to the scope of the input.
    pub fn forward<'input>(&self, input: &Tensor<'input>) -> Result<Tensor<'input>> {
        match &self.0.network {
            // A script may return one of its own tensors, and no two threads may have handles on
            // one.
            Network::Script(module) => {
                Ok(input.sibling(module.forward_ts(&[&input.owner.raw])?.f_alias()?))
            }
            Network::Layers(layer) => layer.forward("", &self.0.weights, false, input),
        }
    }
}

impl fmt::Debug for SharedModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SharedModel({} weights)", self.borrow().0.weights.len())
    }
}

impl fmt::Debug for BorrowedModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "BorrowedModel({} weights)", self.0.weights.len())
    }
}
