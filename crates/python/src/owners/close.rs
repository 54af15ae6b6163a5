//! What closing releases, and what it must leave to other handles.

use std::cmp::Reverse;
use std::slice;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use rustc_hash::FxHashSet;
use torcharena_core::thresholds::WORTH_TRIMMING;

use super::handle::Handle;
use super::others::OwnedByHandles;
use super::outside::Outside;
use super::{named, registry};
use crate::cpython::{address, instance_dict, is_a, user_line};
use crate::host::{self, Cause, OwnershipError, callbacks, host};
use crate::reach::backward::grad_of;
use crate::reach::{Found, Reach, search, search_all, training};
use crate::release::{self, Failures, Reason};

/// Releases all that belongs to a tensor, module or optimizer, of which the caller has one
/// reference.
pub(super) fn close_value(object: &Bound<'_, PyAny>, is_shared: bool) -> PyResult<()> {
    let (py, mut found) = (object.py(), search(object, Reach::Strict));
    let grad = host::facts(object).and_then(|facts| grad_of(object, &facts));
    found.tensors.extend(grad.and_then(|grad| host::existing_object(py, grad)));

    let Outside { stored, only_optimizers } = Outside::of(object, &found, is_shared);
    let others = match only_optimizers {
        Some(_) => OwnedByHandles::default(),
        None => OwnedByHandles::find(py).and_callees(py),
    };
    match registry::container_count(py) {
        0 => named::forget(py),
        _ => named::allow_for(py, others.len()),
    }
    let is_ours = |part: &Bound<'_, PyAny>| {
        !others.includes(py, address(part)) && !stored.contains(&address(part))
    };
    found.modules.retain(is_ours);
    let had_native_state = take_native_state(py, &mut found)?;
    if had_native_state {
        let mut seen = FxHashSet::default();
        found.tensors.retain(|tensor| seen.insert(address(tensor)));
        let stored = Outside::of(object, &found, is_shared).stored;
        found.tensors.retain(|tensor| !stored.contains(&address(tensor)));
    }
    found.tensors.retain(is_ours);
    if is_a(object, &host(py).module) || host::facts(object).is_some_and(|it| it.requires_grad) {
        let optimizers = match only_optimizers.filter(|_| !had_native_state) {
            Some(optimizers) => optimizers,
            None => training::instances(py, slice::from_ref(&host(py).optimizer))?,
        };
        let state = training::optimizer_state(py, &optimizers, &found.tensors);
        found.tensors.extend(state.into_iter().filter(is_ours));
    }

    let is_large = had_native_state || storage_bytes(&found.tensors) >= WORTH_TRIMMING;
    let outcome = release_found(py, &found, Cause::Close);
    if is_large {
        release::trim(py);
    }
    outcome
}

/// `release(obj)`.
pub fn release_now(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, mut found) = (obj.py(), releasable(obj, "release")?);
    if let Ok(handle) = obj.cast::<Handle>() {
        return handle.get().close(py);
    }
    take_native_state(py, &mut found)?;
    release_found(py, &found, Cause::Release)
}

/// Makes modules let go of weights that native code keeps for them, as for TorchScript and
/// quantized modules, and adds the tensors that this brings to light. Says whether there were any.
fn take_native_state<'py>(py: Python<'py>, found: &mut Found<'py>) -> PyResult<bool> {
    let mut changed = Vec::new();
    for module in found.modules.iter().filter(|module| has_native_state(module)) {
        callbacks(py).drop_native_state(py, module, (&user_line(py, None)).into())?;
        changed.push(module.clone());
    }
    let has_changed = !changed.is_empty();
    found.tensors.extend(search_all(py, changed, Reach::Strict).tensors);
    Ok(has_changed)
}

pub fn has_native_state(module: &Bound<'_, PyAny>) -> bool {
    let is_native = |value: Bound<'_, PyAny>| is_a(&value, &host(module.py()).script_object);
    instance_dict(module).is_some_and(|attributes| attributes.values().into_iter().any(is_native))
}

fn release_found(py: Python<'_>, found: &Found, cause: Cause) -> PyResult<()> {
    let mut failures = Failures::default();
    close_all(&found.handles, &mut failures);
    let reason = Reason { cause, line: user_line(py, None), variable: None };
    failures.add(release::force(py, &found.tensors, &reason));
    failures.into_result(py, None)
}

fn storage_bytes(tensors: &[Bound<'_, PyAny>]) -> usize {
    let mut seen = FxHashSet::default();
    let facts = tensors.iter().filter_map(host::facts);
    facts.filter(|facts| seen.insert(facts.storage)).map(|facts| facts.storage_bytes).sum()
}

/// The handles among `objects`.
pub fn as_handles<'a>(objects: &'a [Bound<'_, PyAny>]) -> impl Iterator<Item = &'a Handle> {
    objects.iter().filter_map(|object| Some(object.cast::<Handle>().ok()?.get()))
}

/// Closes the handles among `objects`, newest first. None stops another.
pub fn close_all(objects: &[Bound<'_, PyAny>], failures: &mut Failures) {
    let mut handles: Vec<_> = objects.iter().filter_map(|it| it.cast::<Handle>().ok()).collect();
    handles.sort_by_key(|handle| Reverse(handle.get().serial()));
    for handle in handles {
        failures.add(handle.get().close_from_any_thread(handle.py()));
    }
}

/// What `release` or `adopt` may take from `obj`. It fails before anything has changed.
pub fn releasable<'py>(obj: &Bound<'py, PyAny>, verb: &str) -> PyResult<Found<'py>> {
    if obj.cast::<PyIterator>().is_ok() {
        return Err(PyTypeError::new_err(format!(
            "obj is an iterator, which {verb}() cannot search. Pass a list."
        )));
    }
    let found = search(obj, Reach::Strict);
    as_handles(&found.handles).try_for_each(|handle| handle.check_thread(obj.py()))?;
    let owned = OwnedByHandles::find(obj.py());
    let is_owned = |part: &Bound<'_, PyAny>| owned.includes(obj.py(), address(part));
    let mut native_modules = found.modules.iter().filter(|module| has_native_state(module));
    if registry::ownership_of(obj.py(), address(obj)).is_some()
        || found.tensors.iter().any(is_owned)
        || native_modules.any(is_owned)
    {
        return Err(OwnershipError::new_err(format!(
            "cannot {verb} what an open handle owns. Close the handle, or {verb} that."
        )));
    }
    Ok(found)
}

/// Frees this thread's open resources while the interpreter is still whole, newest first.
pub fn abandon_at_exit(py: Python<'_>) {
    for object in registry::handles(py).iter().rev() {
        if let Ok(handle) = object.cast::<Handle>().map(Bound::get)
            && handle.is_open_on_this_thread()
            && let Err(error) = handle.abandon(py)
        {
            error.write_unraisable(py, Some(object));
        }
    }
}
