//! The tensor handle: ownership, threads and autograd.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;

use tch::{Device, Kind};
use torcharena_core::scope::{Owner, Plain, Region};
use torcharena_torch::tensor::{Facts, Native};

use super::escape::{Destination, Handles};
use super::scope::lending_to_autograd;
use super::{Error, Result, Scope};

/// Lets this crate implement the core's trait for tch's type.
pub(super) struct Held {
    pub(super) raw: tch::Tensor,
}

impl Plain for Held {}

/// The one handle on a tensor. It is not `Clone`, `Send` or `Sync`, and cannot outlive its scope.
///
/// Dropping it frees the tensor at once, unless a view or an autograd graph shares the memory.
/// The result of an operation belongs to the scope of the tensor that it was called on.
pub struct Tensor<'scope> {
    // The token is what rejects `thread::spawn(move || x)` and `x.clone()`.
    pub(super) owner: Owner<Held>,
    // This rejects `scope(|s| s.zeros(..))`, which would return a handle to a released tensor.
    _scope: PhantomData<&'scope ()>,
}

/// A tensor that nothing else refers to, on its way to another thread.
#[derive(Debug)]
pub struct Sendable(tch::Tensor);

/// A tensor that cannot cross threads, because a view, a gradient or a graph is tied to it.
#[derive(Debug, thiserror::Error)]
#[error("a tensor cannot cross threads while {reason}")]
pub struct Shared<'scope> {
    /// The tensor, unchanged.
    pub tensor: Tensor<'scope>,
    reason: &'static str,
}

impl From<Shared<'_>> for Error {
    fn from(shared: Shared<'_>) -> Self {
        Self::Invalid(shared.to_string())
    }
}

impl<'scope> Tensor<'scope> {
    #[inline]
    pub(super) fn new(raw: tch::Tensor, region: Option<Rc<Region>>) -> Self {
        Self { owner: Owner::new(Held { raw }, region), _scope: PhantomData }
    }

    /// A handle on `raw` in the same scope as this one.
    #[inline]
    pub(super) fn sibling(&self, raw: tch::Tensor) -> Self {
        Self::new(raw, self.owner.region())
    }

    pub(super) fn into_raw(self) -> tch::Tensor {
        self.owner.into_inner().raw
    }

    pub(super) fn native(&self) -> Native<'_> {
        Native::from(&self.owner.raw)
    }

    pub(super) fn facts(&self) -> Facts<'_> {
        self.native().facts()
    }

    /// Releases the handle now, as dropping it does.
    pub fn close(self) {
        self.owner.release();
    }

    /// The size of each dimension.
    pub fn shape(&self) -> Vec<i64> {
        self.facts().shape().map(Vec::from).unwrap_or_default()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        let product = |count: usize, &size: &i64| count.wrapping_mul(size as usize);
        self.facts().shape().map_or(0, |shape| shape.iter().fold(1, product))
    }

    /// The type of the elements.
    pub fn kind(&self) -> Result<Kind> {
        Ok(self.owner.raw.f_kind()?)
    }

    /// Where the elements are.
    pub fn device(&self) -> Device {
        self.owner.raw.device()
    }

    /// Whether autograd follows it.
    pub fn requires_grad(&self) -> bool {
        self.facts().requires_grad
    }

    /// Makes autograd follow it.
    pub fn with_grad(self) -> Result<Self> {
        drop(self.owner.raw.f_set_requires_grad(true)?);
        Ok(self)
    }

    /// Adds the gradient of this scalar to each leaf that it depends on.
    pub fn backward(&self) -> Result<()> {
        Ok(lending_to_autograd(|| self.owner.raw.f_backward())?)
    }

    /// The gradient that [`backward`](Self::backward) has accumulated, if any.
    pub fn grad(&self) -> Option<Self> {
        self.facts().grad.map(|grad| self.sibling(grad.share()))
    }

    /// Makes the tensor `Send`, if no alias of it or of its memory remains.
    pub fn into_sendable(self) -> Result<Sendable, Shared<'scope>> {
        let facts = self.facts();
        let reason = if facts.node().is_some() || facts.grad.is_some() {
            "it has a graph or a gradient; use copy() on detach()"
        } else if facts.other_users() > 0 {
            "a view or a graph refers to it"
        } else if !facts.is_storage_unshared() || facts.base.is_some() {
            "it shares its memory; use copy()"
        } else {
            return Ok(Sendable(self.into_raw()));
        };
        Err(Shared { tensor: self, reason })
    }

    /// Opens the rest of tch. [`Scope::adopt`] brings results back.
    ///
    /// # Safety
    /// No alias that is made through the result (by `shallow_clone`, a view, or an operation that
    /// autograd records) may be used on another thread while a handle shares its memory. A pointer
    /// to its data must not be used once the handle is gone. tch's methods without the `f_` prefix
    /// panic on failure.
    pub unsafe fn raw(&self) -> &tch::Tensor {
        &self.owner.raw
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Takes over a tensor that tch made.
    pub fn adopt(&self, tensor: tch::Tensor) -> Tensor<'scope> {
        Tensor::new(tensor, Some(self.region.clone()))
    }

    /// Takes over a tensor that another thread has sent.
    pub fn receive(&self, sent: Sendable) -> Tensor<'scope> {
        self.adopt(sent.0)
    }
}

impl<'scope> Handles<'scope> for Tensor<'scope> {
    type In<'target> = Tensor<'target>;

    fn move_to<'target>(mut self, destination: &Destination) -> Tensor<'target> {
        destination.receive(&mut self.owner);
        Tensor { owner: self.owner, _scope: PhantomData }
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind() {
            Ok(kind) => write!(formatter, "Tensor({kind:?}, {:?})", self.shape()),
            Err(_) => write!(formatter, "Tensor({:?})", self.shape()),
        }
    }
}

/// Runs `body` without recording a graph, and restores the mode even after a panic.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    let _restore = tch::no_grad_guard();
    body()
}

/// Seeds libtorch's random number generator, which all threads share.
pub fn manual_seed(seed: i64) {
    tch::manual_seed(seed);
}
