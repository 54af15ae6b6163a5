//! Connects libtorch's operators to the pager.

use std::ffi::c_char;
use std::slice;

use torcharena_core::pager::{self, Operand};

use crate::message::caught;
use crate::tensor::Native;

shim! {
    fn ta_paging_install(callbacks: &Callbacks);
    fn ta_paging_watch(is_wanted: bool);
    fn ta_paging_adopt(tensor: Native<'_>);
}

/// Mirrors `PagingCallbacks` in paging.cpp.
#[repr(C)]
struct Callbacks {
    smallest: extern "C" fn() -> usize,
    adopt: unsafe extern "C" fn(*const Operand, usize),
    enter: unsafe extern "C" fn(*const c_char, *const Operand, usize),
    leave: extern "C" fn(),
}

/// For an arena that spills. The allocator must have been installed.
pub fn install() -> Result<(), String> {
    // SAFETY: the callbacks may be called from any thread, for the life of the process.
    unsafe { ta_paging_install(&Callbacks { smallest, adopt, enter, leave }) };
    pager::install(watch)
}

/// For a limit on the whole job.
pub fn install_for_job() -> Result<(), String> {
    install().and_then(|()| pager::install_for_job())
}

/// Lets the pager move a tensor that is older than the limit. Call it after [`install_for_job`].
pub fn adopt_tensor(tensor: Native<'_>) {
    // SAFETY: the tensor is alive.
    unsafe { ta_paging_adopt(tensor) }
}

fn watch(is_wanted: bool) {
    // SAFETY: the pager calls this under its lock.
    unsafe { ta_paging_watch(is_wanted) }
}

extern "C" fn smallest() -> usize {
    pager::smallest_operand()
}

unsafe extern "C" fn adopt(first: *const Operand, count: usize) {
    // SAFETY: the shim describes this many live storages.
    caught(|| unsafe { pager::adopt(slice::from_raw_parts(first, count)) });
}

unsafe extern "C" fn enter(name: *const c_char, first: *const Operand, count: usize) {
    // SAFETY: as above, and the name is that of the operator's schema.
    caught(|| unsafe { pager::enter_operator(name, slice::from_raw_parts(first, count)) });
}

extern "C" fn leave() {
    caught(pager::leave_operator);
}
