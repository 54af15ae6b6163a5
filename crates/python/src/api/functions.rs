//! The module's functions.

use pyo3::prelude::*;
use torcharena_core::budget::{Bytes, Device, Total};
use torcharena_core::{pager, pool};
use torcharena_torch::allocator;

use super::arguments::wrong_type;
use super::limit;
use crate::arenas::{BIRTHS, Purpose, current};
use crate::blocks::members;
use crate::cpython::{self, address, dictionary};
use crate::hooks::{Feature, require};
use crate::host::{self, ReleaseRecord, SourceLine};
use crate::owners::{self, Handle, threads};
use crate::reach::{Reach, search};
use crate::release as releasing;

#[pyfunction]
pub fn keep(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let _call = threads::begin_call(obj.py())?;
    members::keep(obj);
    Ok(())
}

#[pyfunction]
pub fn release(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let _call = threads::begin_call(obj.py())?;
    require(obj.py(), Feature::Release)?;
    owners::release_now(obj)
}

#[pyfunction]
pub fn is_released(obj: &Bound<'_, PyAny>) -> PyResult<bool> {
    let _call = threads::begin_call(obj.py())?;
    match obj.is_instance_of::<Handle>() || host::native(obj).is_some() {
        true => Ok(members::is_released(obj)),
        false => Err(wrong_type("obj", "a tensor or a handle", obj)),
    }
}

/// The lines of this thread's leak checks and limits that a `yield` would suspend.
#[pyfunction]
pub fn resumable_checks(py: Python<'_>) -> Vec<SourceLine> {
    let mut arenas = current::resumable(py);
    arenas.retain(|it| it.options.purpose == Purpose::LeakCheck || !it.options.limit.is_empty());
    arenas.iter().map(|arena| (&arena.site.line).into()).collect()
}

dictionary! {
    /// The fields of `torcharena.stats()`.
    pub struct ProcessStats {
        live_tensors: usize,
        live_bytes: usize,
        peak_bytes: usize,
        reserved_bytes: usize,
    }
}

#[pyfunction]
pub fn stats(py: Python<'_>, device: &Bound<'_, PyAny>) -> PyResult<ProcessStats> {
    let _call = threads::begin_call(py)?;
    let device = limit::device(device)?;
    let has_pool = device == Device::CPU && allocator::is_installed();
    Ok(ProcessStats {
        live_tensors: BIRTHS.read(py).live_tensors(),
        live_bytes: Total::on(device).live(),
        peak_bytes: Total::on(device).peak(),
        reserved_bytes: if has_pool { pool::reserved_bytes() + pager::reserved_bytes() } else { 0 },
    })
}

/// The part of the live bytes on a device that was passed to `keep`.
#[pyfunction]
pub fn kept_bytes(device: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(Total::on(limit::device(device)?).kept())
}

#[pyfunction]
pub fn trim(py: Python<'_>) -> PyResult<()> {
    let _call = threads::begin_call(py)?;
    require(py, Feature::Trim)?;
    BIRTHS.write(py).shrink();
    releasing::trim(py);
    torcharena_core::spill::note_cache_emptied();
    Ok(())
}

/// How many tensors and handles have been born in arenas so far.
#[pyfunction]
pub fn birth_count(py: Python<'_>) -> u64 {
    BIRTHS.read(py).serial
}

#[pyfunction]
pub fn tensors_in<'py>(obj: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
    search(obj, Reach::Strict).tensors
}

#[pyfunction]
pub fn release_record(tensor: &Bound<'_, PyAny>) -> Option<ReleaseRecord> {
    releasing::record_of(tensor.py(), address(tensor))
}

#[pyfunction]
pub fn user_line(py: Python<'_>) -> SourceLine {
    (&cpython::user_line(py, None)).into()
}

#[pyfunction]
pub fn format_size(bytes: usize) -> String {
    Bytes(bytes).to_string()
}

/// Checks a limit, and gives its bytes: for a mapping, those of the tightest device.
#[pyfunction]
pub fn parse_limit(limit: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(limit::limit(limit)?.least())
}
