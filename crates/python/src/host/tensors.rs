//! From a `torch.Tensor` object to its native tensor, and back.

use pyo3::prelude::*;
use torcharena_torch::object::{self, native_of};
use torcharena_torch::tensor::{Facts, Native};
use torcharena_torch::weak_storage;

use super::lent::host;
use crate::cpython::{is_a, revive};

/// `None` for any object that is not a tensor.
#[inline]
pub fn native<'a>(object: &'a Bound<'_, PyAny>) -> Option<Native<'a>> {
    // SAFETY: the type was checked, and the borrow keeps the object alive.
    is_a(object, &host(object.py()).tensor).then(|| unsafe { native_of(object.as_ptr()) })
}

#[inline]
pub fn facts<'a>(object: &'a Bound<'_, PyAny>) -> Option<Facts<'a>> {
    native(object).map(Native::facts)
}

/// The Python object of a native tensor, if it has one already.
pub fn existing_object<'py>(py: Python<'py>, tensor: Native) -> Option<Bound<'py, PyAny>> {
    // SAFETY: a tensor forgets its object before that is freed.
    unsafe { revive(py, tensor.facts().python_object()?) }
}

/// `None` for any object that is not a bare storage.
pub fn storage_facts<'a>(object: &'a Bound<'_, PyAny>) -> Option<Facts<'a>> {
    // SAFETY: the type was checked, and the borrow keeps the object alive.
    is_a(object, &host(object.py()).storage)
        .then(|| unsafe { object::storage_facts(object.as_ptr()) })
}

/// The Python object of a tensor's storage, if it has one already.
#[inline]
pub fn existing_storage<'py>(py: Python<'py>, facts: &Facts) -> Option<Bound<'py, PyAny>> {
    // SAFETY: a storage forgets its object before that is freed.
    unsafe { revive(py, weak_storage::python_object(facts)?) }
}
