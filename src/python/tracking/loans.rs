//! The arenas that are lent to autograd's threads, for the length of a backward pass.

use std::mem::ManuallyDrop;
use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::arena::Arena;
use crate::budget::AccountId;
use crate::python::cpython::{AnyThreadWithGil, Gil};
use crate::sys::loan::{Lending, Loan};

/// What of a loan only the holder of the GIL may see.
struct Lender {
    lending: ManuallyDrop<Lending>,
    arena: Option<Rc<Arena>>,
    thread: usize,
}

/// By the loan's address.
struct Lenders(FxHashMap<usize, Lender>);

// SAFETY: arenas are copied and dropped only under the GIL, and only `end` drops a lending.
unsafe impl AnyThreadWithGil for Lenders {}

static LENDERS: Gil<Lenders> = Gil::new(Lenders(FxHashMap::with_hasher(FxBuildHasher)));

/// Returns what [`end`] needs. A pass inside a hook lends on what its thread has borrowed.
pub(super) fn begin(
    py: Python<'_>,
    lend: impl FnOnce() -> Lending,
    arena: Option<Rc<Arena>>,
    thread: usize,
) -> usize {
    let thread = lender_thread(py).unwrap_or(thread);
    let lending = ManuallyDrop::new(lend());
    let key = Arc::as_ptr(&lending.loan) as usize;
    LENDERS.write(py).0.insert(key, Lender { lending, arena, thread });
    key
}

/// # Safety
/// Call it on the thread that began the loan.
pub(super) unsafe fn end(py: Python<'_>, key: usize) {
    let lender = LENDERS.write(py).0.remove(&key);
    drop(lender.map(|lender| ManuallyDrop::into_inner(lender.lending)));
}

/// `None` without a loan, and `Some(None)` if the lender is in no arena.
#[inline]
pub(super) fn arena(py: Python<'_>) -> Option<Option<Rc<Arena>>> {
    with_lender(py, |lender| lender.arena.clone().filter(|arena| arena.is_open()))
}

/// The `current::thread_id` of the thread that is waiting for the backward pass which is running
/// this code. It may be this thread's own, and is 0 if that thread is not registered.
pub(crate) fn lender_thread(py: Python<'_>) -> Option<usize> {
    with_lender(py, |lender| lender.thread)
}

/// Names a lent arena that has a limit. It needs no GIL.
pub(super) fn describe(account: AccountId) -> Option<String> {
    // SAFETY: it is not kept.
    let names = &unsafe { Loan::current() }?.names;
    names.iter().find(|it| it.0 == account).map(|it| it.1.clone())
}

#[inline]
fn with_lender<R>(py: Python<'_>, work: impl FnOnce(&Lender) -> R) -> Option<R> {
    // SAFETY: only its address is used.
    let key = ptr::from_ref(unsafe { Loan::current() }?) as usize;
    LENDERS.read(py).0.get(&key).map(work)
}
