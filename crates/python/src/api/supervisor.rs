//! What the supervisor of `torcharena run` reads of other processes. None of it needs torch.

use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use torcharena_core::os::gauges::GaugePage;
use torcharena_core::os::{mappings, process, resident};
use torcharena_core::pager;

/// Those of another process.
#[pyclass(frozen, module = "torcharena._native")]
pub struct Gauges(GaugePage);

#[pymethods]
impl Gauges {
    #[new]
    fn new(path: PathBuf) -> PyResult<Self> {
        Ok(Self(GaugePage::map(&File::options().read(true).write(true).open(path)?)?))
    }

    /// The bytes of imports, of tensors, of arrays, and of paged tensors that are in files. Tensors
    /// and arrays are given at their highest since the last call.
    fn take(&self) -> (usize, usize, usize, usize) {
        let it = self.0.gauges();
        let (tensors, arrays) = (it.tensors.take_highest(), it.arrays.take_highest());
        (it.imports.load(Relaxed), tensors, arrays, it.paged.load(Relaxed))
    }
}

/// The process, and then its descendants.
#[pyfunction]
pub fn family(root: u32) -> Vec<u32> {
    resident::family(root)
}

/// For each mapping of a data file: its path, and its resident, proportional and written bytes.
#[pyfunction]
pub fn data_files(process: u32) -> Vec<(String, usize, usize, usize)> {
    mappings::data_files_of(process)
}

#[pyfunction]
pub fn die_with_parent() -> PyResult<()> {
    Ok(process::die_with_parent()?)
}

/// The least memory limit that has room for this many bytes.
#[pyfunction]
pub fn least_limit(bytes: usize) -> usize {
    pager::least_limit(bytes)
}
