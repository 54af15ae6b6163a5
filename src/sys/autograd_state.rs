//! What autograd is doing on this thread, and what a node has saved.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;

use super::graph::Edge;
use super::tensor::Native;

shim! {
    fn ta_is_in_backward() -> bool;
    fn ta_autograd_state(state: *mut AutogradState);
    fn ta_each_saved(node: usize, visit: unsafe extern "C" fn(*mut c_void, Native<'_>), visitor: *mut c_void);
}

/// Mirrors `AutogradState` in autograd_state.cpp.
#[derive(Default, Clone, Copy)]
#[repr(C)]
pub(crate) struct AutogradState {
    /// These two name a node: in backward the one that is running, and otherwise the last one made.
    pub(crate) thread: u64,
    pub(crate) sequence: u64,
    pub(crate) is_in_backward: bool,
    pub(crate) is_grad_enabled: bool,
}

assert_layout!(AutogradState, 24, thread: 0, sequence: 8, is_in_backward: 16, is_grad_enabled: 17);

impl AutogradState {
    pub(crate) fn now() -> Self {
        let mut state = Self::default();
        // SAFETY: it reads only this thread's own variables.
        unsafe { ta_autograd_state(&mut state) };
        state
    }
}

/// It takes no lock, so it may be asked under any of libtorch's.
pub(crate) fn is_in_backward() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ta_is_in_backward() }
}

/// Visits the tensors that a node has saved, apart from those that hooks have packed.
///
/// # Safety
/// No backward pass may be running through the node, no Python error may be set, and `visit` must
/// not release the GIL.
pub(crate) unsafe fn each_saved<F: FnMut(Native<'_>)>(_py: Python<'_>, edge: &Edge, mut visit: F) {
    unsafe extern "C" fn forward<F: FnMut(Native<'_>)>(visit: *mut c_void, tensor: Native<'_>) {
        // SAFETY: the shim passes the closure back during the call that it was given to.
        drop(catch_unwind(AssertUnwindSafe(|| unsafe { (*visit.cast::<F>())(tensor) })));
    }
    // SAFETY: a node's id is its address, and the edge keeps it alive. The caller promises the rest.
    unsafe { ta_each_saved(edge.facts().id, forward::<F>, (&raw mut visit).cast()) };
}

thread_local! {
    static IS_RESTORING: Cell<bool> = const { Cell::new(false) };
}

/// What `allocate` gets is for a saved tensor that was spilled, and is coming back.
pub(super) fn restoring<R>(allocate: impl FnOnce() -> R) -> R {
    let before = IS_RESTORING.replace(true);
    let block = allocate();
    IS_RESTORING.set(before);
    block
}

pub(crate) fn is_restoring() -> bool {
    IS_RESTORING.get()
}
