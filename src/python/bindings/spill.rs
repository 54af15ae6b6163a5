//! Reads the `spill=` argument.

use std::path::{self, PathBuf};

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBool;

use super::arguments::wrong_type;
use crate::python::tracking::Spill;

/// `None` and `False` both mean no spilling.
pub(super) fn spill(value: Option<&Bound<'_, PyAny>>, has_limit: bool) -> PyResult<Option<Spill>> {
    let Some(value) = value else { return Ok(None) };
    let folder = match value.cast::<PyBool>() {
        Ok(flag) if !flag.is_true() => return Ok(None),
        Ok(_) => None,
        Err(_) => Some(
            value.extract().map_err(|_| wrong_type("spill", "True, False or a folder", value))?,
        ),
    };
    if !has_limit {
        return Err(PyValueError::new_err(
            "spill needs a limit to fit into, as in arena(limit='2GiB', spill=True)",
        ));
    }
    let folder = folder.map(|folder| usable(value, folder)).transpose()?;
    Ok(Some(Spill { folder: folder.map(Into::into) }))
}

/// Fails now, and not in the middle of the first step that is too large. The result is absolute,
/// since the program may change its directory.
fn usable(value: &Bound<'_, PyAny>, folder: PathBuf) -> PyResult<PathBuf> {
    let tried = path::absolute(&folder).and_then(|it| tempfile::tempfile_in(&it).map(|_| it));
    tried.or_else(|error| {
        let text = format!("spill={} is not a folder that takes a file: {error}", value.repr()?);
        Err(match PyErr::from(error).get_type(value.py()) {
            class if class.is_subclass_of::<PyOSError>()? => PyErr::from_type(class, text),
            _ => PyOSError::new_err(text),
        })
    })
}
