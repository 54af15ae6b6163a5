//! The arenas that are lent to autograd's threads, for the length of a backward pass.

use std::ptr;
use std::rc::Rc;
use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_torch::loan::{Lending, Loan};

use super::arena::Arena;
use crate::cpython::Gil;

/// What of a loan only the holder of the GIL may see.
struct Lender {
    arena: Option<Rc<Arena>>,
    thread: usize,
}

/// By the loan's address.
// SAFETY: arenas are copied and dropped only under the GIL.
static LENDERS: Gil<FxHashMap<usize, Lender>> =
    unsafe { Gil::with_counts(FxHashMap::with_hasher(FxBuildHasher)) };

/// Lists who is behind a loan. A pass inside a hook lends on what its thread has borrowed.
pub fn begin(
    py: Python<'_>,
    lend: impl FnOnce() -> Lending,
    arena: Option<Rc<Arena>>,
    thread: usize,
) -> Lending {
    let thread = lender_thread(py).unwrap_or(thread);
    let lending = lend();
    LENDERS.write(py).insert(Arc::as_ptr(&lending.loan) as usize, Lender { arena, thread });
    lending
}

pub fn end(py: Python<'_>, lending: &Lending) {
    let lender = LENDERS.write(py).remove(&(Arc::as_ptr(&lending.loan) as usize));
    drop(lender);
}

/// `None` without a loan, and `Some(None)` if the lender is in no arena.
#[inline]
pub fn arena(py: Python<'_>) -> Option<Option<Rc<Arena>>> {
    with_lender(py, |lender| lender.arena.clone().filter(|arena| arena.is_open()))
}

/// The `current::thread_id` of the thread that is waiting for the backward pass which is running
/// this code. It may be this thread's own, and is 0 if that thread is not registered.
pub fn lender_thread(py: Python<'_>) -> Option<usize> {
    with_lender(py, |lender| lender.thread)
}

#[inline]
fn with_lender<R>(py: Python<'_>, work: impl FnOnce(&Lender) -> R) -> Option<R> {
    // SAFETY: only its address is used.
    let key = ptr::from_ref(unsafe { Loan::current() }?) as usize;
    LENDERS.read(py).get(&key).map(work)
}
