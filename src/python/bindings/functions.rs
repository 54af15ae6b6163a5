//! The module's functions.

use pyo3::prelude::*;

use super::arguments::wrong_type;
use super::limit;
use crate::budget::{Bytes, Device, Total};
use crate::pool;
use crate::python::block::members;
use crate::python::cpython::{self, address};
use crate::python::host::{self, ReleaseRecord, SourceLine};
use crate::python::owned::{self, Handle, threads};
use crate::python::reach::{Reach, search};
use crate::python::release as releasing;
use crate::python::tracking::{BIRTHS, Purpose, current, hooks};

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    macro_rules! add {
        ($($function:ident),*) => { $(module.add_function(wrap_pyfunction!($function, module)?)?;)* };
    }
    add!(keep, release, is_released, stats, trim);
    add!(birth_count, tensors_in, release_record, user_line, format_size, parse_limit);
    add!(resumable_checks, warn_on_use);
    Ok(())
}

#[pyfunction]
fn keep(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let _call = threads::begin_call(obj.py())?;
    members::keep(obj);
    Ok(())
}

#[pyfunction]
fn release(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let _call = threads::begin_call(obj.py())?;
    owned::release_now(obj)
}

#[pyfunction]
fn is_released(obj: &Bound<'_, PyAny>) -> PyResult<bool> {
    let _call = threads::begin_call(obj.py())?;
    match obj.is_instance_of::<Handle>() || host::native(obj).is_some() {
        true => Ok(members::is_released(obj)),
        false => Err(wrong_type("obj", "a tensor or a handle", obj)),
    }
}

/// The lines of this thread's leak checks and limits that a `yield` would suspend.
#[pyfunction]
fn resumable_checks(py: Python<'_>) -> Vec<SourceLine> {
    let mut arenas = current::resumable(py);
    arenas.retain(|it| {
        it.options.purpose == Purpose::LeakCheck || !it.options.limit.by_device.is_empty()
    });
    arenas.iter().map(|arena| (&arena.site.line).into()).collect()
}

/// The fields of `torcharena.stats()`.
#[derive(IntoPyObject)]
struct ProcessStats {
    live_tensors: usize,
    live_bytes: usize,
    peak_bytes: usize,
    reserved_bytes: usize,
}

#[pyfunction]
fn stats(py: Python<'_>, device: &Bound<'_, PyAny>) -> PyResult<ProcessStats> {
    let _call = threads::begin_call(py)?;
    let device = limit::device(device)?;
    let has_pool = device == Device::CPU && hooks::are_installed();
    Ok(ProcessStats {
        live_tensors: BIRTHS.read(py).live_tensors(),
        live_bytes: Total::on(device).live(),
        peak_bytes: Total::on(device).peak(),
        reserved_bytes: if has_pool { pool::reserved_bytes() } else { 0 },
    })
}

#[pyfunction]
fn trim(py: Python<'_>) -> PyResult<()> {
    let _call = threads::begin_call(py)?;
    BIRTHS.write(py).shrink();
    releasing::trim(py);
    Ok(())
}

/// How many tensors and handles have been born in arenas so far.
#[pyfunction]
fn birth_count(py: Python<'_>) -> u64 {
    BIRTHS.read(py).serial
}

#[pyfunction]
fn tensors_in<'py>(obj: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
    search(obj, Reach::Strict).tensors
}

#[pyfunction]
fn release_record(tensor: &Bound<'_, PyAny>) -> Option<ReleaseRecord> {
    releasing::record_of(tensor.py(), address(tensor))
}

#[pyfunction]
fn warn_on_use(tensor: &Bound<'_, PyAny>, text: &str) -> PyResult<()> {
    releasing::warn_on_use(tensor, text)
}

#[pyfunction]
fn user_line(py: Python<'_>) -> SourceLine {
    (&cpython::user_line(py, None)).into()
}

#[pyfunction]
fn format_size(bytes: usize) -> String {
    Bytes(bytes).to_string()
}

#[pyfunction]
fn parse_limit(limit: &Bound<'_, PyAny>) -> PyResult<()> {
    limit::limit(limit).map(drop)
}
