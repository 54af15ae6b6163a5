//! Reads arguments, with errors that name them.

use std::io;
use std::path::{Path, PathBuf};

use pyo3::exceptions::{PyOSError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyString};
use torcharena_core::pager;

use crate::arenas::{Policy, Spill};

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

/// `None` and `False` both mean no spilling.
pub(super) fn spill(value: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Spill>> {
    let Some(value) = value else { return Ok(None) };
    if let Ok(flag) = value.cast::<PyBool>() {
        return Ok(flag.is_true().then_some(Spill { folder: None }));
    }
    let path = folder("spill", "True, False or a folder", value, pager::usable_folder)?;
    Ok(Some(Spill { folder: Some(path.into()) }))
}

pub(super) fn folder(
    name: &str,
    expected: &str,
    value: &Bound<'_, PyAny>,
    check: fn(&Path) -> io::Result<PathBuf>,
) -> PyResult<PathBuf> {
    let path: PathBuf = value.extract().map_err(|_| wrong_type(name, expected, value))?;
    check(&path).or_else(|error| {
        let text = format!("{name}={} is not a folder that takes a file: {error}", value.repr()?);
        Err(match PyErr::from(error).get_type(value.py()) {
            class if class.is_subclass_of::<PyOSError>()? => PyErr::from_type(class, text),
            _ => PyOSError::new_err(text),
        })
    })
}
