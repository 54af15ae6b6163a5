//! Opening and closing scopes.

use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::rc::Rc;

use super::Result;
use super::escape::{Destination, Handles};
use crate::budget::{Budget, Payer, Refusal};
use crate::pool;
use crate::scope::{Ledger, Region, Stats, paying_with, with_current};
use crate::sys::allocator::{self, Router};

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
    open(None, None, body)
}

/// As [`scope`], but an allocation that would take it and its children past `bytes` of CPU
/// storage fails with [`Error::OutOfMemory`](super::Error::OutOfMemory).
pub fn scope_with_limit<R>(
    bytes: usize,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> Result<R>,
) -> Result<R> {
    open(None, Some(bytes), body)
}

/// Gives idle pool memory back to the operating system now. Otherwise it goes within three seconds.
pub fn trim() {
    pool::trim();
}

impl<'scope, 'parent> Scope<'scope, 'parent> {
    /// Runs `body` in a scope inside this one.
    pub fn nested<R>(
        &self,
        body: impl for<'inner> FnOnce(&'inner Scope<'inner, 'scope>) -> Result<R>,
    ) -> Result<R> {
        open(Some(self.region.clone()), None, body)
    }

    /// As [`nested`](Self::nested), with a limit as in [`scope_with_limit`].
    pub fn nested_with_limit<R>(
        &self,
        bytes: usize,
        body: impl for<'inner> FnOnce(&'inner Scope<'inner, 'scope>) -> Result<R>,
    ) -> Result<R> {
        open(Some(self.region.clone()), Some(bytes), body)
    }

    /// Hands a handle, or a tuple, vector or map of them, to the parent scope.
    pub fn escape<H: Handles<'scope>>(&self, handles: H) -> H::In<'parent> {
        handles.move_to(&Destination::Parent(self.region.parent.clone()))
    }

    /// Takes handles out of every scope and limit. They live until they are dropped.
    pub fn keep<H: Handles<'scope>>(&self, handles: H) -> H::In<'static> {
        handles.move_to(&Destination::Nowhere)
    }

    /// The scope's figures so far.
    pub fn stats(&self) -> Stats {
        self.region.ledger.stats()
    }
}

fn open<'parent, R>(
    parent: Option<Rc<Region>>,
    limit: Option<usize>,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'parent>) -> R,
) -> R {
    allocator::install::<CurrentScope>();
    run(parent, limit, |scope| paying_with(&scope.region.ledger.budget, || body(scope)))
}

/// A scope that owns handles but leaves allocation as it is, to a Python arena for instance.
pub(super) fn borrowing_the_allocator<R>(
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'static>) -> R,
) -> R {
    run(None, None, body)
}

/// Cleanup is here and not in a `Drop`, so that forgetting a value cannot skip it.
fn run<'parent, R>(
    parent: Option<Rc<Region>>,
    limit: Option<usize>,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'parent>) -> R,
) -> R {
    let ledger = Ledger::new(with_current(|enclosing| Budget::open(enclosing, limit, None)));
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
        with_current(|budget| work(budget.map(Payer::from).unwrap_or_default()))
    }

    fn explain(_payer: Payer<'_>, refusal: Refusal) -> String {
        refusal.describe("The scope")
    }
}
