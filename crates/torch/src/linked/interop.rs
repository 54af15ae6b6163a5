//! Tensors to and from Python, for extension modules that use the Rust API.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use torch_sys::C_tensor;

use crate::tensor::Native;

shim! {
    fn ta_torch_version(major_and_minor: &mut [u32; 2]);
    fn ta_from_python(object: *mut PyObject) -> *mut C_tensor;
    fn ta_to_python(tensor: Native<'_>) -> *mut PyObject;
}

/// Fails unless Python's torch has the minor version that this module was compiled for. Another
/// version's libraries may supply every symbol, and still lay their objects out differently.
pub fn check_torch(py: Python<'_>) -> PyResult<()> {
    static IS_CHECKED: AtomicBool = AtomicBool::new(false);
    if IS_CHECKED.load(Relaxed) {
        return Ok(());
    }
    let mut built_for = [0; 2];
    // SAFETY: it writes two numbers, and calls nothing in libtorch.
    unsafe { ta_torch_version(&mut built_for) };
    let [major, minor] = built_for;
    let running: String = py.import("torch")?.getattr("__version__")?.extract()?;
    if !running.starts_with(&format!("{major}.{minor}.")) {
        return Err(PyRuntimeError::new_err(format!(
            "this extension module was compiled for torch {major}.{minor}, but {running} is \
             running. Install torch {major}.{minor}, or a build of the module for this torch."
        )));
    }
    IS_CHECKED.store(true, Relaxed);
    Ok(())
}

pub fn from_python(object: &Bound<'_, PyAny>) -> PyResult<tch::Tensor> {
    // SAFETY: the GIL is held, and the shim checks the type.
    let tensor = unsafe { ta_from_python(object.as_ptr()) };
    if tensor.is_null() {
        return Err(PyErr::fetch(object.py()));
    }
    // SAFETY: the tensor is new, and ours.
    Ok(unsafe { tch::Tensor::from_ptr(tensor) })
}

pub fn to_python<'py>(py: Python<'py>, tensor: Native<'_>) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the shim returns a new reference or sets an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ta_to_python(tensor)) }
}
