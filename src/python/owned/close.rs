//! What closing releases, and what it must leave to other handles.

use std::cmp::Reverse;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use rustc_hash::FxHashSet;

use super::handle::Handle;
use super::registry;
use crate::python::cpython::{address, is_a};
use crate::python::host::{self, Cause, OwnershipError, host};
use crate::python::reach::{Found, Reach, search, search_all, training};
use crate::python::release::in_use::Patience;
use crate::python::release::{self, Failures, Reason};

/// Closing less than this is not worth a walk through the heaps.
const WORTH_TRIMMING: usize = 1 << 20;

/// Releases all that belongs to a tensor, module or optimizer.
pub(super) fn close_value(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = object.py();
    let mut found = search(object, Reach::Strict);
    let grad = host::facts(object).and_then(|facts| facts.grad);
    found.tensors.extend(grad.and_then(|grad| host::existing_object(py, grad)));

    let shared = owned_tensors(py);
    found.tensors.retain(|tensor| !shared.contains(&address(tensor)));
    if is_a(object, &host(py).module) || host::facts(object).is_some_and(|it| it.requires_grad) {
        let state = training::optimizer_state(py, &found.tensors)?;
        found.tensors.extend(state.into_iter().filter(|it| !shared.contains(&address(it))));
    }

    let mut failures = Failures::default();
    close_all(&found.handles, &mut failures);
    let bytes = storage_bytes(&found.tensors);
    failures.add(release::force(
        py,
        &found.tensors,
        &Reason::here(py, Cause::Close),
        Patience::Deliberate,
    ));
    if bytes >= WORTH_TRIMMING {
        release::trim(py);
    }
    failures.into_result(py, None)
}

fn storage_bytes(tensors: &[Bound<'_, PyAny>]) -> usize {
    let mut seen = FxHashSet::default();
    let facts = tensors.iter().filter_map(host::facts);
    facts.filter(|facts| seen.insert(facts.storage)).map(|facts| facts.storage_bytes).sum()
}

/// The addresses of the tensors that open handles own.
pub(crate) fn owned_tensors(py: Python<'_>) -> FxHashSet<usize> {
    search_all(py, registry::values(py), Reach::Strict).tensors.iter().map(address).collect()
}

/// The handles among `objects`.
pub(crate) fn as_handles<'a>(objects: &'a [Bound<'_, PyAny>]) -> impl Iterator<Item = &'a Handle> {
    objects.iter().filter_map(|object| Some(object.cast::<Handle>().ok()?.get()))
}

/// Closes the handles among `objects`, newest first. None stops another.
pub(crate) fn close_all(objects: &[Bound<'_, PyAny>], failures: &mut Failures) {
    let mut handles: Vec<_> = objects.iter().filter_map(|it| it.cast::<Handle>().ok()).collect();
    handles.sort_by_key(|handle| Reverse(handle.get().serial()));
    for handle in handles {
        failures.add(handle.get().close_from_any_thread(handle.py()));
    }
}

/// What `release` or `adopt` may take from `obj`. It fails before anything has changed.
pub(crate) fn releasable<'py>(obj: &Bound<'py, PyAny>, verb: &str) -> PyResult<Found<'py>> {
    if obj.cast::<PyIterator>().is_ok() {
        return Err(PyTypeError::new_err(format!(
            "obj is an iterator, which {verb}() cannot search. Pass a list."
        )));
    }
    let found = search(obj, Reach::Strict);
    as_handles(&found.handles).try_for_each(|handle| handle.check_thread(obj.py()))?;
    let owned = owned_tensors(obj.py());
    if registry::owner_line(obj).is_some()
        || found.tensors.iter().any(|it| owned.contains(&address(it)))
    {
        return Err(OwnershipError::new_err(format!(
            "cannot {verb} what an open handle owns. Close the handle, or {verb} that."
        )));
    }
    Ok(found)
}

/// Frees this thread's open resources while the interpreter is still whole, newest first.
pub(crate) fn abandon_at_exit(py: Python<'_>) {
    for object in registry::handles(py).iter().rev() {
        if let Ok(handle) = object.cast::<Handle>().map(Bound::get)
            && handle.is_open_on_this_thread()
            && let Err(error) = handle.abandon(py)
        {
            error.write_unraisable(py, Some(object));
        }
    }
}
