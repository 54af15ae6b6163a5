//! The native side of `torch.Tensor` objects.

use std::ffi::{c_char, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use super::tensor::Native;

/// Sets a Python error about a subject. The shim calls it with the GIL held.
pub(crate) type Raise = unsafe extern "C" fn(subject: *const c_void);

shim! {
    fn ta_to_python(tensor: Native<'_>) -> *mut PyObject;
    fn ta_entomb(object: *mut PyObject, successor: *mut PyObject, raise: Raise, pin_storage: bool, is_forced: bool,) -> *const c_char;
}

pub(crate) fn to_python<'py>(py: Python<'py>, tensor: Native<'_>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the shim returns a new reference or sets an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ta_to_python(tensor)) }
}

/// # Safety
/// `object` must be a `torch.Tensor` that outlives `'a`.
pub(crate) unsafe fn native_of<'a>(object: *mut PyObject) -> Native<'a> {
    // SAFETY: tombstone.cpp asserts that the tensor follows the object's header.
    unsafe { Native::new(object.add(1).cast()) }
}

/// A tensor object that is being born or is dying, so its reference count must not change.
/// `None` until it has a native tensor.
///
/// # Safety
/// The memory at `address` must be a `torch.Tensor`'s for `'a`.
pub(crate) unsafe fn unfinished_tensor<'a, 'py>(
    py: Python<'py>,
    address: usize,
) -> Option<(Borrowed<'a, 'py, PyAny>, Native<'a>)> {
    let object = address as *mut PyObject;
    // SAFETY: promised by the caller. An `at::Tensor` is one pointer, which starts as zero.
    unsafe {
        (*object.add(1).cast::<usize>() != 0)
            .then(|| (Borrowed::from_ptr(py, object), native_of(object)))
    }
}

/// Moves the native tensor from `object` to `successor`, and leaves one that calls `raise` when used.
/// `is_forced` says that references to `object` may exist which the caller has not counted.
///
/// # Safety
/// The GIL must be held. `object` must be a `torch.Tensor` that no native call is using, and
/// `successor` one straight from `tp_alloc`.
pub(crate) unsafe fn entomb(
    object: *mut PyObject,
    successor: *mut PyObject,
    raise: Raise,
    pin_storage: bool,
    is_forced: bool,
) -> Result<(), super::Thrown> {
    // SAFETY: promised by the caller.
    unsafe { super::message::checked(ta_entomb(object, successor, raise, pin_storage, is_forced)) }
}
