//! What the reporter of `torcharena run` waits for.

use std::time::Duration;

use pyo3::prelude::*;

use crate::os::thread_exit::ParkOnExit;
use crate::os::{sigterm, wakeup};
use crate::python::tracking::recorder;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(catch_sigterm, module)?)?;
    module.add_function(wrap_pyfunction!(release_sigterm, module)?)?;
    module.add_function(wrap_pyfunction!(wait_for_work, module)?)
}

/// Delays SIGTERM, unless the program handles it. Says whether one has arrived.
#[pyfunction]
fn catch_sigterm() -> bool {
    sigterm::catch();
    sigterm::has_arrived()
}

/// Ends the process, if a SIGTERM was delayed.
#[pyfunction]
fn release_sigterm() {
    sigterm::release();
}

/// Sleeps until SIGTERM arrives or a worker thread wants a census. Says whether one does.
#[pyfunction]
fn wait_for_work(py: Python<'_>, seconds: f64) -> bool {
    let _parking = ParkOnExit::new();
    py.detach(|| wakeup::wait(Duration::try_from_secs_f64(seconds).unwrap_or_default()));
    recorder::take_census_request()
}
