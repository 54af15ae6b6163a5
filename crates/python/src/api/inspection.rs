//! The functions behind `snapshot`, `why_alive` and the verdict of `torcharena run`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_torch::weak_storage::WeakStorage;

use crate::arenas::samples;
use crate::hooks::{Feature, require};
use crate::host::{Finding, RootVariable};
use crate::inspect::{self, Extent, Subject};
use crate::owners::threads;
use crate::profile;

/// While it lives, no new storage gets the id of one that its census saw.
#[pyclass(frozen, module = "torcharena._native")]
pub struct StorageIds {
    _weak: Vec<WeakStorage>,
}

#[pyfunction]
pub fn census_of_process(py: Python<'_>) -> PyResult<(Vec<Finding>, StorageIds)> {
    let (_call, _parking) = (threads::begin_call(py)?, ParkOnExit::new());
    require(py, Feature::Report)?;
    let mut weak = Vec::new();
    let findings = inspect::take(py, &Subject::Process, Extent::Heap, Some(&mut weak))?;
    Ok((findings, StorageIds { _weak: weak }))
}

/// Leaves out the locals of these `codes`, and these names in a namespace, each known by its `id`.
#[pyfunction]
pub fn paths_to(
    obj: &Bound<'_, PyAny>,
    codes: Vec<usize>,
    names: Vec<(usize, String)>,
) -> PyResult<Vec<String>> {
    let (_call, _parking) = (threads::begin_call(obj.py())?, ParkOnExit::new());
    require(obj.py(), Feature::Report)?;
    inspect::paths_to(obj, |variable| match variable.code {
        Some(code) => codes.contains(&code),
        None => names.iter().any(|it| Some(it.0) == variable.home && it.1 == variable.name),
    })
}

#[pyfunction]
pub fn listen_for_model_use(py: Python<'_>) -> PyResult<u64> {
    profile::prepare(py)?;
    Ok(samples::listen_for_model_use())
}

/// The objects of `roots` that are still alive, by name.
#[pyfunction]
pub fn find_again(py: Python<'_>, roots: Vec<RootVariable>) -> PyResult<Bound<'_, PyDict>> {
    let _parking = ParkOnExit::new();
    inspect::find_again(py, &roots)
}
