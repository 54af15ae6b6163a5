//! The functions that the package calls as it is imported, after a fork, and at exit.

use std::path::PathBuf;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyType;
use torcharena_core::os::process;

use super::arena::ArenaObject;
use super::arguments::wrong_type;
use crate::arenas::current;
use crate::hooks::{HOOKS, Hook};
use crate::host::{self, Host};
use crate::limits::covers;
use crate::owners::{self, threads};
use crate::reach::backward;
use crate::{cpython, release};

#[pyfunction]
pub fn load_adapter(path: PathBuf, major: u32, minor: u32) -> PyResult<()> {
    torcharena_torch::load(&path, [major, minor])
        .map_err(|error| PyImportError::new_err(error.to_string()))
}

#[pyfunction]
pub fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    host::connect(py, host)?;
    release::prepare(py);
    process::at_fork(None, None, Some(forget_the_parent));
    Ok(())
}

/// It runs after every `fork`, even one that Python does not know of.
extern "C" fn forget_the_parent() {
    covers::forget_generators();
    current::forget_after_fork();
}

/// Makes calls of a subclass of `Arena` skip its `__new__`, which is there for Dynamo to read.
#[pyfunction]
pub fn construct_natively(subclass: &Bound<'_, PyType>) -> PyResult<()> {
    match cpython::use_new_of(&subclass.py().get_type::<ArenaObject>(), subclass) {
        true => Ok(()),
        false => Err(wrong_type("subclass", "a subclass of Arena", subclass)),
    }
}

#[pyfunction]
pub fn after_fork_in_child(py: Python<'_>) {
    cpython::forget_other_threads_calls(py);
    backward::adopt_other_threads_edits(py);
}

#[pyfunction]
pub fn shut_down(py: Python<'_>) {
    threads::release_queued(py);
    owners::abandon_at_exit(py);
    current::stop_for_exit();
}

/// Each hook's name, purpose, targets and features.
#[pyfunction]
pub fn hooks() -> Vec<(&'static str, &'static str, &'static [&'static str], Vec<&'static str>)> {
    let features = |hook: &Hook| hook.features.iter().map(|feature| feature.name()).collect();
    HOOKS.iter().map(|hook| (hook.name, hook.purpose, hook.targets, features(hook))).collect()
}
