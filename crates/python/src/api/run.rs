//! What `torcharena run` needs inside each process: to measure it, and to leave its signals be.

use std::os::fd::IntoRawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use torcharena_core::budget::Device;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_core::os::{gauges, resident, sigterm, wakeup};
use torcharena_core::profile::Place;
use torcharena_core::thresholds::GAUGE_PERIOD;

use crate::arenas::{BIRTHS, current, recorder};
use crate::cpython::{self, MethodHook, Origin, Original, ThisThread};
use crate::hooks::{Feature, require};
use crate::host::callbacks;
use crate::inspect::peak::{self, PeakRow};
use crate::job::{arrays, levels};
use crate::owners::threads;
use crate::profile::roles;

/// Delays SIGTERM, unless the program handles it. Says whether one has arrived.
#[pyfunction]
pub fn catch_sigterm() -> bool {
    sigterm::catch(|| cpython::run_soon(|py| callbacks(py).sigterm_has_arrived(py)));
    sigterm::has_arrived()
}

/// Ends the process, if a SIGTERM was delayed. Otherwise it ends the wait for work.
#[pyfunction]
pub fn release_sigterm() {
    sigterm::release();
    wakeup::send();
}

/// Sleeps until SIGTERM arrives, a worker thread wants a census, or the process has outgrown its
/// last report. Says which of the last two it was. Meanwhile it keeps the gauges up to date.
#[pyfunction]
pub fn wait_for_work(py: Python<'_>, seconds: f64) -> (bool, bool) {
    let _parking = ParkOnExit::new();
    let (start, longest) =
        (Instant::now(), Duration::try_from_secs_f64(seconds).unwrap_or_default());
    let has_grown = py.detach(|| {
        loop {
            let is_woken = wakeup::wait(GAUGE_PERIOD.min(longest));
            levels::refresh();
            let has_grown = levels::has_grown();
            if is_woken || has_grown || start.elapsed() >= longest {
                return has_grown;
            }
        }
    });
    (recorder::take_census_request(), has_grown)
}

#[pyfunction]
pub fn anonymous_bytes() -> Option<usize> {
    resident::anonymous()
}

/// What importing libraries has taken, beside their files.
#[pyfunction]
pub fn imported_bytes() -> usize {
    gauges::own().map_or(0, |gauges| gauges.imports.load(Relaxed))
}

/// Starts measuring what is no tensor. Returns a descriptor of the gauges, for the caller to close.
#[pyfunction]
pub fn start_gauges(py: Python<'_>, is_forked: bool) -> PyResult<i32> {
    require(py, Feature::Run)?;
    Ok(levels::start(is_forked)?.into_raw_fd())
}

/// What NumPy's arrays were at their peak.
#[pyfunction]
pub fn array_rows() -> Vec<PeakRow> {
    peak::rows(arrays::at_peak().iter().map(|(source, sum)| (Device::CPU, source.into(), *sum)))
}

#[pyfunction]
pub fn mapped_weights(py: Python<'_>) -> PyResult<(Vec<PeakRow>, Vec<String>)> {
    let _call = threads::begin_call(py)?;
    Ok(peak::mapped_weights(py))
}

/// Lets time pass, which is counted in births, for a program that grows without making tensors.
#[pyfunction]
pub fn count_a_birth(py: Python<'_>) {
    BIRTHS.write(py).serial += 1;
}

/// The user's line that has started some work on another thread.
#[pyclass(frozen, module = "torcharena._native")]
pub struct Starter(Place);

/// `None` unless a profile is open, and a line of the user's is running.
#[pyfunction]
pub fn starter(py: Python<'_>) -> Option<Starter> {
    let arena = current::arena(py).filter(|_| roles::are_wanted())?;
    let located = cpython::locate(ThisThread::attached(py), &arena.site.line.file)?;
    (located.origin == Origin::User).then_some(Starter(located.place))
}

/// Sets this thread's, and returns the former one.
#[pyfunction]
pub fn replace_starter(starter: Option<&Bound<'_, Starter>>) -> Option<Starter> {
    cpython::replace_starter(starter.map(|it| it.get().0.clone())).map(Starter)
}

/// Calls a function as it is dropped. A `__del__` would swallow a Ctrl-C that came meanwhile.
#[pyclass(module = "torcharena._native")]
pub struct Farewell {
    #[pyo3(get, set)]
    function: Option<Py<PyAny>>,
}

#[pymethods]
impl Farewell {
    #[new]
    fn new() -> Self {
        Self { function: None }
    }
}

impl Drop for Farewell {
    fn drop(&mut self) {
        self.function.take().inspect(call_unnoticed);
    }
}

/// Has `sys.exit` call the function first. It stays the same object.
#[pyfunction]
pub fn before_exit(py: Python<'_>, function: Py<PyAny>) -> PyResult<()> {
    struct Exit;
    static FUNCTION: OnceLock<Py<PyAny>> = OnceLock::new();

    impl MethodHook for Exit {
        const NAME: &str = "exit";

        fn original() -> &'static Original {
            static ORIGINAL: Original = Original::new();
            &ORIGINAL
        }

        fn called() {
            FUNCTION.get().inspect(|function| call_unnoticed(function));
        }
    }

    FUNCTION.get_or_init(|| function);
    cpython::hook_method::<Exit>(py.import("sys")?.as_any())
}

/// The program gets the errors that its signals raise, and none of ours.
fn call_unnoticed(function: &Py<PyAny>) {
    cpython::after_call(|py| {
        recorder::undisturbed(|| {
            // A signal may have come before, which Python has not yet acted on.
            let interruption = py.check_signals().err();
            match function.call0(py) {
                Err(ours) if ours.is_instance_of::<PyException>(py) => {
                    ours.write_unraisable(py, None);
                }
                Err(error) => cpython::raise_soon(error),
                Ok(_) => {}
            }
            interruption.into_iter().for_each(cpython::raise_soon);
        });
    });
}
