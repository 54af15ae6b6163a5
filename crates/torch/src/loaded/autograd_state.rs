//! What autograd is doing on this thread, and what a node has saved.

use std::cell::Cell;
use std::ffi::c_void;

use pyo3::prelude::*;

use super::graph::Edge;
use crate::message::caught;
use crate::tensor::Native;

shim! {
    fn ta_is_in_backward() -> bool;
    fn ta_autograd_state() -> AutogradState;
    fn ta_each_saved(node: usize, visit: unsafe extern "C" fn(*mut c_void, Native<'_>), visitor: *mut c_void);
}

/// Mirrors `AutogradState` in autograd_state.cpp.
#[derive(Default, Clone, Copy)]
#[repr(C)]
pub struct AutogradState {
    /// These two name a node: in backward the one that is running, and otherwise the last one made.
    pub thread: u64,
    pub sequence: u64,
    pub is_in_backward: bool,
    pub is_grad_enabled: bool,
}

impl AutogradState {
    pub fn now() -> Self {
        // SAFETY: it reads only this thread's own variables.
        unsafe { ta_autograd_state() }
    }
}

/// It takes no lock, so it may be asked under any of libtorch's.
pub fn is_in_backward() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ta_is_in_backward() }
}

/// Visits the tensors that a node has saved, apart from those that hooks have packed.
///
/// # Safety
/// No backward pass may be running through the node, no Python error may be set, and `visit` must
/// not release the GIL.
pub unsafe fn each_saved<F: FnMut(Native<'_>)>(_py: Python<'_>, edge: &Edge, mut visit: F) {
    unsafe extern "C" fn forward<F: FnMut(Native<'_>)>(visit: *mut c_void, tensor: Native<'_>) {
        // SAFETY: the shim passes the closure back during the call that it was given to.
        caught(|| unsafe { (*visit.cast::<F>())(tensor) });
    }
    // SAFETY: a node's id is its address, and the edge keeps it alive. The caller promises the
    // rest.
    unsafe { ta_each_saved(edge.facts().id, forward::<F>, (&raw mut visit).cast()) };
}

thread_local! {
    static IS_FOR_SPILLING: Cell<bool> = const { Cell::new(false) };
}

/// What `work` allocates or frees is for a saved tensor that spills, on its way out or back.
pub(super) fn for_spilling<R>(work: impl FnOnce() -> R) -> R {
    let before = IS_FOR_SPILLING.replace(true);
    let result = work();
    IS_FOR_SPILLING.set(before);
    result
}

pub fn is_for_spilling() -> bool {
    IS_FOR_SPILLING.get()
}
