//! The module's functions.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyType};

use super::arena::ArenaObject;
use super::arguments::{self, wrong_type};
use crate::budget::Bytes;
use crate::budget::Charge;
use crate::os::process;
use crate::pool;
use crate::python::cpython;
use crate::python::cpython::gil::address;
use crate::python::host::{self, Host, LineTuple, OwnershipError, line_tuple};
use crate::python::owned::handle::{self, Handle};
use crate::python::owned::threads;
use crate::python::reach::search::{Found, Reach, search};
use crate::python::release::failures::Failures;
use crate::python::release::in_use::Patience;
use crate::python::release::tombstone::{self as releasing, Cause};
use crate::python::tracking::births::BIRTHS;
use crate::python::tracking::current;
use crate::python::tracking::hooks;

pub(super) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    macro_rules! add {
        ($($function:ident),*) => { $(module.add_function(wrap_pyfunction!($function, module)?)?;)* };
    }
    add!(load_adapter, connect, construct_natively, shut_down, has_hooks);
    add!(keep, release, is_released, stats, trim);
    add!(tensors_in, epitaph, user_line, format_size, parse_limit);
    Ok(())
}

#[pyfunction]
fn load_adapter(path: std::path::PathBuf, major: u32, minor: u32) -> PyResult<()> {
    crate::sys::adapter::load(&path, [major, minor])
        .map_err(pyo3::exceptions::PyImportError::new_err)
}

#[pyfunction]
fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    host::connect(py, host)?;
    cpython::prepare(py)?;
    releasing::prepare(py);
    process::at_fork(None, None, Some(current::after_fork_in_child));
    Ok(())
}

/// Makes calls of a subclass of `Arena` skip its `__new__`, which is there for Dynamo to read.
#[pyfunction]
fn construct_natively(class: &Bound<'_, PyType>) -> PyResult<()> {
    let base = class.py().get_type::<ArenaObject>();
    if !class.is_subclass(&base)? {
        return Err(wrong_type("class", "a subclass of Arena", class));
    }
    // SAFETY: a base's `tp_new` serves its subclasses.
    unsafe { (*class.as_type_ptr()).tp_new = (*base.as_type_ptr()).tp_new };
    Ok(())
}

#[pyfunction]
fn shut_down(py: Python<'_>) {
    threads::drain(py, false);
    handle::abandon_at_exit(py);
    current::stop_for_exit();
}

#[pyfunction]
fn has_hooks() -> bool {
    hooks::are_installed()
}

#[pyfunction]
fn keep(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = obj.py();
    threads::catch_up(py)?;
    if !hooks::are_installed() {
        return Ok(());
    }
    let found = search(obj, Reach::Generous);
    found.objects().for_each(|object| BIRTHS.write(py).keep(address(object)));
    for tensor in found.tensors.iter().filter_map(host::native) {
        let facts = tensor.facts();
        facts.with_charge(Charge::leave_account);
        facts.grad.map(|grad| grad.facts().with_charge(Charge::leave_account));
    }
    for handle in &found.handles {
        handle.get().with_charge(Charge::leave_account);
    }
    Ok(())
}

/// What `release` or `adopt` may take from `obj`. It fails before anything has changed.
pub(super) fn releasable<'py>(obj: &Bound<'py, PyAny>, verb: &str) -> PyResult<Found<'py>> {
    if obj.cast::<PyIterator>().is_ok() {
        return Err(PyTypeError::new_err(format!(
            "obj is an iterator, which {verb}() cannot search. Pass a list."
        )));
    }
    let found = search(obj, Reach::Strict);
    found.handles.iter().try_for_each(|handle| handle.get().check_thread(obj.py()))?;
    let claimed = handle::claims(obj.py());
    if handle::is_owned(obj)
        || found.tensors.iter().any(|tensor| claimed.contains(&address(tensor)))
    {
        return Err(OwnershipError::new_err(format!(
            "cannot {verb} what an open handle owns. Close the handle, or {verb} that."
        )));
    }
    Ok(found)
}

#[pyfunction]
fn release(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = obj.py();
    threads::catch_up(py)?;
    let found = releasable(obj, "release")?;
    if let Ok(handle) = obj.cast::<Handle>() {
        return handle.get().close(py);
    }
    let mut failures = Failures::default();
    handle::close_all(&found.handles, &mut failures);
    let cause = Cause { by: "release", line: cpython::user_line(py, None), variable: "" };
    failures.add(releasing::force(py, &found.tensors, cause, Patience::Routine));
    failures.into_result(py, None)
}

#[pyfunction]
fn is_released(obj: &Bound<'_, PyAny>) -> PyResult<bool> {
    threads::catch_up(obj.py())?;
    match obj.cast::<Handle>() {
        Ok(handle) => Ok(!handle.get().is_open()),
        Err(_) if host::native(obj).is_some() => Ok(releasing::is_released(obj)),
        Err(_) => Err(wrong_type("obj", "a tensor or a handle", obj)),
    }
}

#[pyfunction]
fn stats(py: Python<'_>) -> PyResult<(usize, usize, usize, usize)> {
    threads::catch_up(py)?;
    let reserved = if hooks::are_installed() { pool::reserved_bytes() } else { 0 };
    Ok((
        BIRTHS.read(py).live_tensors(),
        crate::budget::TOTAL.live(),
        crate::budget::TOTAL.peak(),
        reserved,
    ))
}

#[pyfunction]
fn trim(py: Python<'_>) -> PyResult<()> {
    threads::catch_up(py)?;
    releasing::finish_waiting(py, Patience::Deliberate)?;
    BIRTHS.write(py).shrink();
    releasing::trim(py);
    Ok(())
}

#[pyfunction]
fn tensors_in<'py>(obj: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
    search(obj, Reach::Strict).tensors
}

#[pyfunction]
fn epitaph(tensor: &Bound<'_, PyAny>) -> Option<releasing::EpitaphTuple> {
    releasing::epitaph(tensor.py(), address(tensor))
}

#[pyfunction]
fn user_line(py: Python<'_>) -> LineTuple {
    line_tuple(cpython::user_line(py, None))
}

#[pyfunction]
fn format_size(bytes: usize) -> String {
    Bytes(bytes).to_string()
}

#[pyfunction]
fn parse_limit(limit: &Bound<'_, PyAny>) -> PyResult<usize> {
    arguments::limit(limit)
}
