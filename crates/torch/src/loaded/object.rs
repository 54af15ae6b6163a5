//! The native side of `torch.Tensor` objects.

use std::ffi::{c_char, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;

use crate::message::{Thrown, caught, checked};
use crate::tensor::{Facts, Native};

/// Sets a Python error about a subject. The shim calls it with the GIL held.
pub type Raise = unsafe extern "C" fn(subject: *const c_void);

shim! {
    fn ta_to_python(tensor: Native<'_>) -> *mut PyObject;
    fn ta_storage_facts(storage: *const c_void) -> Facts<'static>;
    fn ta_entomb(object: *mut PyObject, successor: *mut PyObject, raise: Raise, pin_storage: bool, wait: Option<extern "C" fn()>) -> *const c_char;
}

pub fn to_python<'py>(py: Python<'py>, tensor: Native<'_>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the shim returns a new reference or sets an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ta_to_python(tensor)) }
}

/// # Safety
/// `object` must be a `torch.Tensor` that outlives `'a`.
pub unsafe fn native_of<'a>(object: *mut PyObject) -> Native<'a> {
    // SAFETY: tombstone.cpp asserts that the tensor follows the object's header.
    unsafe { Native::new(object.add(1).cast()) }
}

/// Only the facts about a storage are filled in.
///
/// # Safety
/// `object` must be a `torch.UntypedStorage` that outlives `'a`.
pub unsafe fn storage_facts<'a>(object: *mut PyObject) -> Facts<'a> {
    // SAFETY: tombstone.cpp asserts that the storage follows the object's header.
    unsafe { ta_storage_facts(object.add(1).cast()) }
}

/// A tensor object that is being born or is dying, so its reference count must not change.
/// `None` until it has a native tensor.
///
/// # Safety
/// The memory at `address` must be a `torch.Tensor`'s for `'a`.
pub unsafe fn unfinished_tensor<'a, 'py>(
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

/// Moves the native tensor from `object` to `successor`, and leaves one that calls `raise` when
/// used. `may_race` says that another thread may have let go of the tensor, and not yet of
/// `object`.
///
/// # Safety
/// The GIL must be held. `object` must be a `torch.Tensor` that no native call is using, and
/// `successor` one straight from `tp_alloc`.
pub unsafe fn entomb(
    object: *mut PyObject,
    successor: *mut PyObject,
    raise: Raise,
    pin_storage: bool,
    may_race: bool,
) -> Result<(), Thrown> {
    extern "C" fn wait_for_others() {
        caught(torcharena_core::os::threads::let_others_run);
    }
    let wait = may_race.then_some(wait_for_others as extern "C" fn());
    // SAFETY: promised by the caller.
    unsafe { checked(ta_entomb(object, successor, raise, pin_storage, wait)) }
}
