//! Custom operators for Python callers.

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use torcharena_torch::interop::{check_torch, from_python, to_python};
use torcharena_torch::tensor::Native;

use super::operator::apply;
use super::{Error, Operator};

pyo3::import_exception!(torch, OutOfMemoryError);

/// Runs a custom operator on `torch.Tensor` objects, without the GIL, and returns one.
///
/// Inside `with arena():` the result belongs to that arena, like any other tensor.
///
/// Your module works with the minor version of torch that tch was built against. With any other,
/// this raises `RuntimeError` before it touches a tensor.
pub fn call_from_python<'py>(
    py: Python<'py>,
    operator: impl Operator,
    inputs: &[&Bound<'py, PyAny>],
) -> PyResult<Bound<'py, PyAny>> {
    check_torch(py)?;
    let inputs = inputs.iter().map(|input| from_python(input)).collect::<PyResult<Vec<_>>>()?;
    let output =
        py.detach(move || apply(operator, &inputs.iter().map(Native::from).collect::<Vec<_>>()))?;
    to_python(py, Native::from(&output))
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::Invalid(_) => PyValueError::new_err(message),
            Error::OutOfMemory(_) => OutOfMemoryError::new_err(message),
            Error::File { .. } => PyOSError::new_err(message),
            Error::Torch(_) | Error::Other(_) => PyRuntimeError::new_err(message),
        }
    }
}
