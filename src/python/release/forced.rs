//! Releases tensors whoever refers to them.

use std::mem;

use pyo3::prelude::*;

use super::in_use::{InUse, Patience};
use super::record::Reason;
use super::tombstone::PendingRelease;
use crate::python::cpython::{AnyThreadWithGil, CollectorPaused, Gil};
use crate::python::host::{self, host};

struct Pending {
    /// A native call may still be using these.
    releases: Vec<PendingRelease>,
    trim_is_owed: bool,
}

// SAFETY: it holds only Python objects.
unsafe impl AnyThreadWithGil for Pending {}

static PENDING: Gil<Pending> = Gil::new(Pending { releases: Vec::new(), trim_is_owed: false });

/// Whether a NumPy array may point into the storage and rely on this very object to keep it.
pub(crate) fn may_back_an_array(object: &Bound<'_, PyAny>) -> bool {
    let is_plain = object.get_type_ptr().cast() == host(object.py()).tensor.as_ptr();
    is_plain && host::facts(object).is_some_and(|facts| facts.may_back_an_array())
}

/// Each tensor raises from now on, and its memory goes as soon as no native call can be using it.
pub(crate) fn force(
    py: Python<'_>,
    tensors: &[Bound<'_, PyAny>],
    reason: &Reason,
    patience: Patience,
) -> PyResult<()> {
    let paused = CollectorPaused::new(py);
    for tensor in tensors {
        let pin_storage = may_back_an_array(tensor);
        if let Some(mut release) = PendingRelease::begin(tensor, reason.clone())? {
            release.pin_storage = pin_storage;
            PENDING.write(py).releases.push(release);
        }
    }
    drop(paused);
    finish_pending(py, patience)
}

#[inline]
pub(crate) fn finish_pending(py: Python<'_>, patience: Patience) -> PyResult<()> {
    if PENDING.read(py).releases.is_empty() {
        Ok(())
    } else {
        finish_those_not_in_use(py, patience)
    }
}

/// Hands free pages back now, and again when what is pending has gone.
pub(crate) fn trim(py: Python<'_>) {
    let mut pending = PENDING.write(py);
    pending.trim_is_owed = !pending.releases.is_empty();
    crate::pool::trim();
}

fn finish_those_not_in_use(py: Python<'_>, patience: Patience) -> PyResult<()> {
    let paused = CollectorPaused::new(py);
    let Some(in_use) = InUse::find(py, patience) else { return Ok(()) };
    let all = mem::take(&mut PENDING.write(py).releases);
    let (busy, free): (_, Vec<_>) =
        all.into_iter().partition(|it| in_use.includes(it.object.bind(py)));
    PENDING.write(py).releases = busy;
    // Dropping a successor lets go of the GIL, so all are made first.
    let successors: Vec<_> = free.into_iter().map(|release| release.finish(py)).collect();
    drop(paused);
    let has_freed = !successors.is_empty();
    let outcome = successors.into_iter().try_for_each(|successor| successor.map(drop));
    if has_freed && PENDING.read(py).trim_is_owed {
        trim(py);
    }
    outcome
}
