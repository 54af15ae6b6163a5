//! Reads arguments, with errors that name them.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString};

use crate::arenas::Policy;

/// An argument that was given, even as `None`.
pub(super) struct Given<'py>(pub(super) Option<Bound<'py, PyAny>>);

impl<'py> FromPyObject<'_, 'py> for Given<'py> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(Self(Some(object.to_owned())))
    }
}

pub(super) fn wrong_type(name: &str, expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    let kind = value.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    PyTypeError::new_err(format!("{name} must be {expected}, not {kind}"))
}

pub(super) fn name(value: &Bound<'_, PyAny>) -> PyResult<String> {
    match value.cast::<PyString>() {
        Ok(text) => Ok(text.to_string_lossy().into_owned()),
        Err(_) if value.is_callable() => Err(PyTypeError::new_err(
            "name must be a string. To decorate a function, write @arena() with the parentheses.",
        )),
        Err(_) if is_like_a_limit(value) => {
            Err(wrong_type("name", "a string or None (a size goes in limit=)", value))
        }
        Err(_) => Err(wrong_type("name", "a string or None", value)),
    }
}

fn is_like_a_limit(value: &Bound<'_, PyAny>) -> bool {
    value.is_exact_instance_of::<PyInt>()
        || value.is_instance_of::<PyFloat>()
        || value.is_instance_of::<PyDict>()
}

pub(super) fn flag(name: &str, Given(value): Given) -> PyResult<bool> {
    let Some(value) = value else { return Ok(false) };
    value
        .cast::<PyBool>()
        .map(|flag| flag.is_true())
        .map_err(|_| wrong_type(name, "True or False", &value))
}

pub(super) fn policy(Given(value): Given) -> PyResult<Policy> {
    const CHOICES: &str = "'locals', 'all' or 'none'";
    let Some(value) = value else { return Ok(Policy::Locals) };
    let text = value.cast::<PyString>().map_err(|_| wrong_type("release", CHOICES, &value))?;
    match &*text.to_string_lossy() {
        "locals" => Ok(Policy::Locals),
        "all" => Ok(Policy::All),
        "none" => Ok(Policy::None),
        _ => {
            Err(PyValueError::new_err(format!("release must be {CHOICES}, not {}", value.repr()?)))
        }
    }
}
