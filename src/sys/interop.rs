//! Tensors to and from Python, for extension modules that use the Rust API.

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use torch_sys::C_tensor;

use super::tensor::Native;

shim! {
    fn ta_from_python(object: *mut PyObject) -> *mut C_tensor;
    fn ta_to_python(tensor: Native<'_>) -> *mut PyObject;
}

pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<tch::Tensor> {
    // SAFETY: the GIL is held, and the shim checks the type.
    let tensor = unsafe { ta_from_python(object.as_ptr()) };
    if tensor.is_null() {
        return Err(PyErr::fetch(object.py()));
    }
    // SAFETY: the tensor is new, and ours.
    Ok(unsafe { tch::Tensor::from_ptr(tensor) })
}

pub(crate) fn to_python<'py>(py: Python<'py>, tensor: Native<'_>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the shim returns a new reference or sets an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ta_to_python(tensor)) }
}
