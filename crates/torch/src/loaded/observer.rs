//! Hears of each operator that is given a marked tensor, and changes nothing that torch can see.

use std::ffi::{CStr, c_char};

use crate::tensor::Native;

/// Called before the operator runs, on its thread, which may not hold the GIL.
pub type Notify = unsafe extern "C" fn(text: *const c_char);

shim! {
    fn ta_observe(tensor: Native<'_>, notify: Notify, text: *const c_char) -> *const c_char;
    fn ta_notify_if_marked(tensor: Native<'_>) -> bool;
}

/// Marks the tensor for the rest of its life. `notify` is given a copy of `text`.
pub fn observe(tensor: Native<'_>, notify: Notify, text: &CStr) -> Result<(), crate::Thrown> {
    // SAFETY: the tensor is alive, and the shim copies the text.
    unsafe { crate::message::checked(ta_observe(tensor, notify, text.as_ptr())) }
}

/// Says whether any tensor is still marked. If none is, operators are no longer observed.
pub fn notify_if_marked(tensor: Native<'_>) -> bool {
    // SAFETY: the tensor is alive.
    unsafe { ta_notify_if_marked(tensor) }
}
