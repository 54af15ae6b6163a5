//! When `torcharena run` next looks at the program, and whether a model has run since a look.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;
use torcharena_core::thresholds::MOST_BIRTHS_HEARD;

use crate::profile::is_in_module_call;

// The GIL orders every use of these.
static NEXT_LOOK: AtomicU64 = AtomicU64::new(u64::MAX);
static BIRTHS_TO_HEAR: AtomicU64 = AtomicU64::new(0);
static USES_HEARD: AtomicU64 = AtomicU64::new(0);
static FIRST_USE: OnceLock<u64> = OnceLock::new();

/// Call it for each birth under a recorder, with the count of births.
pub fn is_due(_py: Python<'_>, births: u64) -> bool {
    let is_due = births >= NEXT_LOOK.load(Relaxed);
    if is_due {
        // The look sets the real figure, unless its request is lost.
        schedule_census(births.saturating_mul(2));
    }
    is_due
}

/// Asks for a look at this count of births.
#[pyfunction]
pub fn schedule_census(births: u64) {
    NEXT_LOOK.store(births, Relaxed);
}

/// Call it for each birth, with the count of births.
#[inline]
pub fn hear_birth(py: Python<'_>, births: u64) {
    #[cold]
    fn hear(py: Python<'_>, births: u64) {
        BIRTHS_TO_HEAR.fetch_sub(1, Relaxed);
        if is_in_module_call(py) {
            hear_use(py, births);
        }
    }
    if BIRTHS_TO_HEAR.load(Relaxed) > 0 {
        hear(py, births);
    }
}

/// Call it as a backward pass begins.
pub fn hear_use(_py: Python<'_>, births: u64) {
    FIRST_USE.get_or_init(|| births);
    USES_HEARD.fetch_add(1, Relaxed);
    BIRTHS_TO_HEAR.store(0, Relaxed);
}

/// Returns a count that will be higher next time if a model has been used meanwhile.
pub fn listen_for_model_use() -> u64 {
    BIRTHS_TO_HEAR.store(MOST_BIRTHS_HEARD, Relaxed);
    USES_HEARD.load(Relaxed)
}

/// The count of births when a model was first heard to be used.
#[pyfunction]
pub fn first_model_use() -> Option<u64> {
    FIRST_USE.get().copied()
}
