//! The limit on the whole job.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use torcharena_core::pager;
use torcharena_torch::paging::adopt_tensor;

use super::{arguments, limit};
use crate::cpython::dictionary;
use crate::hooks::{Feature, require};
use crate::host;

type Settings = (Option<usize>, Option<PathBuf>);

/// Checks the arguments of `set_memory_limit`. It needs no torch.
#[pyfunction]
pub fn memory_settings(
    size: Option<&Bound<'_, PyAny>>,
    folder: Option<&Bound<'_, PyAny>>,
) -> PyResult<Settings> {
    let bytes = |size: &Bound<'_, PyAny>| {
        let text = size.cast::<PyString>().ok().map(|text| text.to_string_lossy());
        match text.map(|text| pager::parse_memory(&text)) {
            Some(Ok(bytes @ 1..)) => Ok(bytes),
            Some(Err(reason)) => {
                Err(PyValueError::new_err(format!("{} is not a size: {reason}", size.repr()?)))
            }
            _ => limit::size("size", size),
        }
    };
    let usable = |folder| arguments::folder("folder", "a path", folder, pager::folder_on_disk);
    Ok((size.map(bytes).transpose()?, folder.map(usable).transpose()?))
}

/// For `run`, which goes on to become the program. Returns the job's path.
#[pyfunction]
pub fn prepare_job(limit: usize, folder: Option<PathBuf>) -> PyResult<PathBuf> {
    Ok(pager::prepare_job(limit, folder.as_deref())?)
}

/// Joins the job at this path, or a new one. Returns its path.
#[pyfunction]
pub fn join_job(py: Python<'_>, path: Option<PathBuf>) -> PyResult<PathBuf> {
    require(py, Feature::MemoryLimit)?;
    torcharena_torch::spill::cover_process();
    Ok(pager::join(path.as_deref())?)
}

/// Returns the former settings.
#[pyfunction]
pub fn configure_job(limit: Option<usize>, folder: Option<PathBuf>) -> Settings {
    pager::set_limit(limit, folder.as_deref())
}

/// Takes on the tensors among `objects`, and brings the job under its limit.
#[pyfunction]
pub fn enforce_memory_limit(py: Python<'_>, objects: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    require(py, Feature::MemoryLimit)?;
    objects.iter().filter_map(host::native).for_each(adopt_tensor);
    drop(objects);
    py.detach(pager::enforce).map_err(PyValueError::new_err)
}

dictionary! {
    pub struct Paging {
        limit_bytes: Option<usize>,
        moved_bytes: u64,
        written_bytes: u64,
        read_bytes: u64,
        waited_seconds: f64,
    }
}

#[pyfunction]
pub fn paging() -> Paging {
    let pager::Paging { limit_bytes, moved_bytes, written_bytes, read_bytes, waited } =
        pager::paging();
    Paging {
        limit_bytes,
        moved_bytes,
        written_bytes,
        read_bytes,
        waited_seconds: waited.as_secs_f64(),
    }
}
