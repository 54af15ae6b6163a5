//! The functions that the package calls as it is imported, after a fork, and at exit.

use std::path::PathBuf;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::arena::ArenaObject;
use super::arguments::wrong_type;
use crate::os::process;
use crate::python::host::{self, Host};
use crate::python::owned::{self, threads};
use crate::python::reach::backward;
use crate::python::tracking::{current, hooks};
use crate::python::{cpython, release};
use crate::sys::adapter;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(load_adapter, module)?)?;
    module.add_function(wrap_pyfunction!(connect, module)?)?;
    module.add_function(wrap_pyfunction!(construct_natively, module)?)?;
    module.add_function(wrap_pyfunction!(after_fork_in_child, module)?)?;
    module.add_function(wrap_pyfunction!(shut_down, module)?)?;
    module.add_function(wrap_pyfunction!(has_hooks, module)?)
}

#[pyfunction]
fn load_adapter(path: PathBuf, major: u32, minor: u32) -> PyResult<()> {
    adapter::load(&path, [major, minor]).map_err(PyImportError::new_err)
}

#[pyfunction]
fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    host::connect(py, host)?;
    release::prepare(py);
    // With arenas off, nothing is hooked until something is released.
    if host::host(py).enabled {
        release::count_calls(py)?;
        backward::watch_passes(py)?;
    }
    process::at_fork(None, None, Some(current::after_fork_in_child));
    Ok(())
}

/// Makes calls of a subclass of `Arena` skip its `__new__`, which is there for Dynamo to read.
#[pyfunction]
fn construct_natively(subclass: &Bound<'_, PyType>) -> PyResult<()> {
    match cpython::use_new_of(&subclass.py().get_type::<ArenaObject>(), subclass) {
        true => Ok(()),
        false => Err(wrong_type("subclass", "a subclass of Arena", subclass)),
    }
}

#[pyfunction]
fn after_fork_in_child(py: Python<'_>) {
    cpython::forget_other_threads_calls(py);
    backward::adopt_other_threads_edits(py);
}

#[pyfunction]
fn shut_down(py: Python<'_>) {
    threads::release_queued(py);
    owned::abandon_at_exit(py);
    current::stop_for_exit();
}

#[pyfunction]
fn has_hooks() -> bool {
    hooks::are_installed()
}
