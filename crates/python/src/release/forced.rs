//! Releases tensors whoever refers to them.

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::os::threads;
use torcharena_torch::graph::StrongTensor;

use super::record::Reason;
use super::tombstone::PendingRelease;
use super::{captures, dry_run};
use crate::cpython::{CollectorPaused, Gil, OnReturn, address, is_in_call};
use crate::host::{self, host};
use crate::reach::in_use::{is_in_use, start_counting};

struct Pending {
    /// By address. A native call is still using each.
    releases: FxHashMap<usize, PendingRelease>,
    trim_is_owed: bool,
}

static PENDING: Gil<Pending> =
    Gil::new(Pending { releases: FxHashMap::with_hasher(FxBuildHasher), trim_is_owed: false });

struct AfterCall;

impl OnReturn for AfterCall {
    #[inline]
    fn is_waiting(py: Python<'_>) -> bool {
        has_pending(py) || dry_run::may_have_marks() || captures::is_capturing()
    }

    /// The last call out finishes a release.
    fn returned(tensor: &Bound<'_, PyAny>) {
        dry_run::warn_if_marked(tensor);
        captures::note_use(tensor);
        if let Err(error) = finish(tensor.py(), &[address(tensor)]) {
            error.write_unraisable(tensor.py(), None);
        }
    }
}

#[inline]
fn has_pending(py: Python<'_>) -> bool {
    !PENDING.read(py).releases.is_empty()
}

/// The sooner this runs, the fewer calls are under way that were not counted.
pub fn count_calls(py: Python<'_>) -> PyResult<()> {
    start_counting::<AfterCall>(py)
}

/// Whether a NumPy array may point into the storage and rely on this very object to keep it.
pub fn may_back_an_array(object: &Bound<'_, PyAny>) -> bool {
    let is_plain = object.get_type_ptr().cast() == host(object.py()).tensor.as_ptr();
    is_plain && host::facts(object).is_some_and(|facts| facts.may_back_an_array())
}

/// Each tensor raises from now on, and its memory goes as soon as no native call is using it.
pub fn force(py: Python<'_>, tensors: &[Bound<'_, PyAny>], reason: &Reason) -> PyResult<()> {
    let paused = CollectorPaused::new(py);
    let has_held = captures::hold_for_graphs(py, tensors);
    for tensor in tensors {
        let pin_storage = may_back_an_array(tensor);
        if let Some(mut release) = PendingRelease::begin(tensor, reason.clone())? {
            release.pin_storage = pin_storage;
            PENDING.write(py).releases.insert(address(tensor), release);
        }
    }
    drop(paused);
    finish(py, &tensors.iter().map(address).collect::<Vec<_>>())?;
    if has_held { captures::warn_of_holding(py) } else { Ok(()) }
}

/// For releases that wait on a call which was not counted, and so will not finish them.
#[inline]
pub fn finish_pending(py: Python<'_>) -> PyResult<()> {
    if !has_pending(py) {
        return Ok(());
    }
    let addresses: Vec<_> = PENDING.read(py).releases.keys().copied().collect();
    finish(py, &addresses)
}

/// Hands free pages back now, and again when what is pending has gone.
pub fn trim(py: Python<'_>) {
    let is_waiting = has_pending(py);
    PENDING.write(py).trim_is_owed = is_waiting;
    torcharena_core::pager::trim();
    torcharena_core::pool::trim();
}

/// Finishes those of the releases that no call is holding up. Finalizers may run.
fn finish(py: Python<'_>, addresses: &[usize]) -> PyResult<()> {
    let (mut outcome, mut has_freed) = (Ok(()), false);
    let mut held = hold_shared(py, addresses);
    for address in addresses {
        let hold = held.remove(address);
        let paused = CollectorPaused::new(py);
        if !PENDING.read(py).releases.contains_key(address) || is_in_use(py, *address) {
            continue;
        }
        let release = PENDING.write(py).releases.remove(address);
        let successor = release.map(|release| release.finish(py, hold.is_none())).transpose();
        drop(paused);
        (outcome, has_freed) = (outcome.and(successor.map(drop)), true);
    }
    if has_freed && PENDING.read(py).trim_is_owed {
        trim(py);
    }
    outcome
}

/// Each shared tensor would wait for the other threads. While they are held here, no thread can be
/// the last to let go of one, so one wait serves them all.
fn hold_shared(py: Python<'_>, addresses: &[usize]) -> FxHashMap<usize, StrongTensor> {
    let pending = PENDING.read(py);
    let hold = |&address: &usize| {
        let release = pending.releases.get(&address).filter(|_| !is_in_call(py, address))?;
        Some((address, release.hold_if_shared(py)?))
    };
    let held: FxHashMap<_, _> = addresses.iter().filter_map(hold).collect();
    if !held.is_empty() {
        threads::let_others_run();
    }
    held
}
