//! Opening and closing scopes.

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use tch::Device;
use torcharena_core::budget::{self, Budget, Cover, Limits, Payer, Refusal};
use torcharena_core::scope::{Ledger, Region, Stats, paying_with, with_current};
use torcharena_core::{pager, pool};
use torcharena_torch::allocator::{self, Router};
use torcharena_torch::cuda;
use torcharena_torch::loan::{Lending, Loan};

use super::escape::{Destination, Handles};
use super::{Error, Result};

/// Makes handles that live for `'scope`, and can pass them on to `'parent`.
///
/// The parent of an outermost scope is `'static`.
pub struct Scope<'scope, 'parent: 'scope> {
    // Being an `Rc`, it rejects `thread::scope(|t| t.spawn(|| s.randn(..)))`.
    pub(super) region: Rc<Region>,
    // Without invariance `s` could pass for an inner scope, and `s.escape(inner_tensor)` compile.
    _scope: PhantomData<fn(&'scope ()) -> &'scope ()>,
    _parent: PhantomData<&'parent ()>,
}

/// Runs `body` in a scope. However `body` ends, all that the scope still owns is released.
pub fn scope<R>(
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> Result<R>,
) -> Result<R> {
    open(None, &Limits::default(), body)
}

/// As [`scope`], but an allocation that would take it and its children past `bytes` on any
/// one device fails with [`Error::OutOfMemory`](super::Error::OutOfMemory).
pub fn scope_with_limit<R>(
    bytes: usize,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> Result<R>,
) -> Result<R> {
    open(None, &on_each_device(bytes)?, body)
}

/// As [`scope_with_limit`], with a limit for each of some devices. One that the machine lacks is
/// ignored, and one of a kind that cannot be counted is an error.
pub fn scope_with_limits<R>(
    limits: &[(Device, usize)],
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> Result<R>,
) -> Result<R> {
    open(None, &by_device(limits)?, body)
}

/// Gives idle pool memory back to the operating system now. Otherwise it goes within three seconds.
pub fn trim() {
    pager::trim();
    pool::trim();
}

impl<'scope, 'parent> Scope<'scope, 'parent> {
    /// Runs `body` in a scope inside this one.
    pub fn nested<R>(
        &self,
        body: impl for<'inner> FnOnce(&'inner Scope<'inner, 'scope>) -> Result<R>,
    ) -> Result<R> {
        open(Some(self.region.clone()), &Limits::default(), body)
    }

    /// As [`nested`](Self::nested), with a limit as in [`scope_with_limit`].
    pub fn nested_with_limit<R>(
        &self,
        bytes: usize,
        body: impl for<'inner> FnOnce(&'inner Scope<'inner, 'scope>) -> Result<R>,
    ) -> Result<R> {
        open(Some(self.region.clone()), &on_each_device(bytes)?, body)
    }

    /// As [`nested`](Self::nested), with limits as in [`scope_with_limits`].
    pub fn nested_with_limits<R>(
        &self,
        limits: &[(Device, usize)],
        body: impl for<'inner> FnOnce(&'inner Scope<'inner, 'scope>) -> Result<R>,
    ) -> Result<R> {
        open(Some(self.region.clone()), &by_device(limits)?, body)
    }

    /// Hands a handle, or a tuple, vector or map of them, to the parent scope.
    pub fn escape<H: Handles<'scope>>(&self, handles: H) -> H::In<'parent> {
        handles.move_to(&Destination::Parent(self.region.parent.clone()))
    }

    /// Takes handles out of every scope. They live, and count in limits, until they are dropped.
    pub fn keep<H: Handles<'scope>>(&self, handles: H) -> H::In<'static> {
        handles.move_to(&Destination::Nowhere)
    }

    /// The scope's figures so far, with the CPU's bytes.
    pub fn stats(&self) -> Stats {
        self.region.ledger.stats()
    }

    /// As [`stats`](Self::stats), with the bytes on `device`.
    pub fn stats_on(&self, device: Device) -> Result<Stats> {
        Ok(self.region.ledger.stats_on(countable(device)?))
    }
}

#[inline]
pub(super) fn install() -> Result<()> {
    allocator::install::<CurrentScope>().map_err(|error| Error::Torch(error.to_string()))
}

fn countable(device: Device) -> Result<budget::Device> {
    let counted = match device {
        Device::Cpu => Ok(budget::Device::CPU),
        Device::Cuda(index) => match cuda::why_uncounted() {
            Some(reason) => Err(reason),
            None => budget::Device::cuda(index).ok_or("torch has no such device"),
        },
        _ => Err("only the CPU and CUDA can be"),
    };
    counted.map_err(|reason| Error::Invalid(format!("{device:?} cannot be counted: {reason}")))
}

fn on_each_device(bytes: usize) -> Result<Limits> {
    install()?;
    countable(Device::Cuda(0)).map(|_| Limits::on_each_device(bytes))
}

fn by_device(sizes: &[(Device, usize)]) -> Result<Limits> {
    install()?;
    let mut limits = Limits::default();
    for &(device, bytes) in sizes {
        limits.set(countable(device)?, bytes);
    }
    Ok(limits)
}

/// Runs `work` so that what autograd's own threads allocate for it is this thread's to pay for.
pub(super) fn lending_to_autograd<R>(work: impl FnOnce() -> R) -> R {
    let lend = |budget: &Budget| Lending::begin(Some(budget.account().clone()), Cover::default());
    let _lending = with_current(|budget| budget.filter(|_| cuda::has_started()).map(lend));
    work()
}

fn open<'parent, R>(
    parent: Option<Rc<Region>>,
    limits: &Limits,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'parent>) -> Result<R>,
) -> Result<R> {
    install()?;
    if !limits.is_empty() {
        allocator::install_recovery::<CurrentScope>()
            .map_err(|error| Error::Torch(error.to_string()))?;
    }
    run(parent, limits, |scope| paying_with(&scope.region.ledger.budget, || body(scope)))
}

/// A scope that owns handles but leaves allocation as it is, to a Python arena for instance.
pub(super) fn borrowing_the_allocator<R>(
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> R,
) -> R {
    run(None, &Limits::default(), body)
}

/// Cleanup is here and not in a `Drop`, so that forgetting a value cannot skip it.
fn run<'parent, R>(
    parent: Option<Rc<Region>>,
    limits: &Limits,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'parent>) -> R,
) -> R {
    let inside =
        |outer: Option<&Budget>| Budget::with_limits(outer.map(Budget::account), limits, None);
    let ledger = Ledger::new(with_current(inside));
    let scope =
        Scope { region: Region::new(ledger, parent), _scope: PhantomData, _parent: PhantomData };
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)));
    // SAFETY: a token in this region is in a handle that lives for `'scope`, which has ended.
    let closed = unsafe { scope.region.close() };
    outcome
        .and_then(|value| closed.map(|()| value))
        .unwrap_or_else(|panic| panic::resume_unwind(panic))
}

pub(super) struct CurrentScope;

impl Router for CurrentScope {
    #[inline]
    fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R {
        with_current(|budget| {
            // SAFETY: `work` cannot keep it.
            let lent = || unsafe { Loan::current() }?.account.as_ref();
            work(Payer { account: budget.map(Budget::account).or_else(lent), shared: None })
        })
    }

    fn explain(refusal: Refusal) -> String {
        refusal.describe("The scope")
    }
}
