//! Frames and bytecode: the only code that depends on the Python version.

mod bytecode;
mod code;
mod frame;
pub(crate) mod gil;
mod with_block;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyDict;

pub(crate) use code::{Code, Origin, Role, first_line, prepare, user_line, user_stack};
pub(crate) use frame::{Call, Frame, Thread, is_under_frame_hook};
pub(crate) use with_block::{Block, Place};

unsafe extern "C" {
    fn ta_move_weak_references(from: *mut PyObject, to: *mut PyObject);
    fn ta_instance_dict(object: *mut PyObject) -> *mut *mut PyObject;
}

/// # Safety
/// Both objects must be of classes that take weak references, and `to` must have none yet.
pub(crate) unsafe fn move_weak_references(from: &Bound<'_, PyAny>, to: &Bound<'_, PyAny>) {
    // SAFETY: promised by the caller.
    unsafe { ta_move_weak_references(from.as_ptr(), to.as_ptr()) }
}

/// An object's `__dict__`, read without running a descriptor.
pub(crate) fn instance_dict<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyDict>> {
    // SAFETY: the object is alive; the result is null, or points to null or to its dictionary.
    let dict = unsafe {
        Bound::from_borrowed_ptr_or_opt(object.py(), *ta_instance_dict(object.as_ptr()).as_ref()?)
    };
    dict?.cast_into().ok()
}
