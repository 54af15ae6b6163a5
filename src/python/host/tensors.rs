//! From a `torch.Tensor` object to its native tensor, and back.

use pyo3::prelude::*;

use super::lent::host;
use crate::python::cpython::{is_a, revive};
use crate::sys::object::native_of;
use crate::sys::tensor::{Facts, Native};

/// `None` for any object that is not a tensor.
#[inline]
pub(crate) fn native<'a>(object: &'a Bound<'_, PyAny>) -> Option<Native<'a>> {
    // SAFETY: the type was checked, and the borrow keeps the object alive.
    is_a(object, &host(object.py()).tensor).then(|| unsafe { native_of(object.as_ptr()) })
}

#[inline]
pub(crate) fn facts<'a>(object: &'a Bound<'_, PyAny>) -> Option<Facts<'a>> {
    native(object).map(Native::facts)
}

/// The Python object of a native tensor, if it has one already.
pub(crate) fn existing_object<'py>(py: Python<'py>, tensor: Native) -> Option<Bound<'py, PyAny>> {
    // SAFETY: a tensor forgets its object before that is freed.
    unsafe { revive(py, tensor.facts().python_object()?) }
}
