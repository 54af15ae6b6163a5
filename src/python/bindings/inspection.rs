//! The functions behind `snapshot`, `why_alive` and the verdict of `torcharena run`.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::os::thread_exit::ParkOnExit;
use crate::python::census::{self, Extent, Subject, watch};
use crate::python::host::{Finding, RootVariable};
use crate::python::owned::threads;
use crate::python::tracking::looks;
use crate::sys::weak_storage::WeakStorage;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<StorageIds>()?;
    module.add_function(wrap_pyfunction!(census_of_process, module)?)?;
    module.add_function(wrap_pyfunction!(find_again, module)?)?;
    module.add_function(wrap_pyfunction!(listen_for_model_use, module)?)?;
    module.add_function(wrap_pyfunction!(outside_pool, module)?)?;
    module.add_function(wrap_pyfunction!(paths_to, module)?)?;
    module.add_function(wrap_pyfunction!(schedule_census, module)?)
}

/// While it lives, no new storage gets the id of one that its census saw.
#[pyclass(frozen, module = "torcharena._native")]
struct StorageIds {
    _weak: Vec<WeakStorage>,
}

#[pyfunction]
fn census_of_process(py: Python<'_>) -> PyResult<(Vec<Finding>, StorageIds)> {
    let (_call, _parking) = (threads::begin_call(py)?, ParkOnExit::new());
    let mut weak = Vec::new();
    let findings = census::take(py, &Subject::Process, Extent::Heap, Some(&mut weak))?;
    Ok((findings, StorageIds { _weak: weak }))
}

/// Leaves out the locals of these `codes`, and these names in a namespace, each known by its `id`.
#[pyfunction]
fn paths_to(
    obj: &Bound<'_, PyAny>,
    codes: Vec<usize>,
    names: Vec<(usize, String)>,
) -> PyResult<Vec<String>> {
    let (_call, _parking) = (threads::begin_call(obj.py())?, ParkOnExit::new());
    census::paths_to(obj, |variable| match variable.code {
        Some(code) => codes.contains(&code),
        None => names.iter().any(|it| Some(it.0) == variable.home && it.1 == variable.name),
    })
}

#[pyfunction]
fn outside_pool() -> Option<isize> {
    watch::outside_pool()
}

#[pyfunction]
fn schedule_census(births: u64) {
    looks::schedule(births);
}

#[pyfunction]
fn listen_for_model_use() -> u64 {
    looks::listen_for_model_use()
}

/// The objects of `roots` that are still alive, by name.
#[pyfunction]
fn find_again(py: Python<'_>, roots: Vec<RootVariable>) -> PyResult<Bound<'_, PyDict>> {
    let _parking = ParkOnExit::new();
    census::find_again(py, &roots)
}
