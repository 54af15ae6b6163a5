//! Reads the `spill=` argument.

use std::io;
use std::path::PathBuf;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyBool;
use torcharena_core::pager;

use super::arguments::wrong_type;
use crate::arenas::Spill;

/// `None` and `False` both mean no spilling.
pub(super) fn spill(value: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Spill>> {
    let Some(value) = value else { return Ok(None) };
    let folder = match value.cast::<PyBool>() {
        Ok(flag) if !flag.is_true() => return Ok(None),
        Ok(_) => None,
        Err(_) => Some(
            value.extract().map_err(|_| wrong_type("spill", "True, False or a folder", value))?,
        ),
    };
    let folder =
        folder.map(|it: PathBuf| usable("spill", value, pager::usable_folder(&it))).transpose()?;
    Ok(Some(Spill { folder: folder.map(Into::into) }))
}

pub(super) fn usable(
    name: &str,
    value: &Bound<'_, PyAny>,
    checked: io::Result<PathBuf>,
) -> PyResult<PathBuf> {
    checked.or_else(|error| {
        let text = format!("{name}={} is not a folder that takes a file: {error}", value.repr()?);
        Err(match PyErr::from(error).get_type(value.py()) {
            class if class.is_subclass_of::<PyOSError>()? => PyErr::from_type(class, text),
            _ => PyOSError::new_err(text),
        })
    })
}
