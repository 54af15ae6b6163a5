//! When `torcharena run` next looks at the program, and whether a model has run since a look.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::python::cpython;

/// A frame of one of these functions is a module's call.
const MODULE_CALLS: [&str; 2] = ["_call_impl", "forward"];
/// Each birth that is listened to costs a walk of the stack, so listening ends by itself.
const MOST_BIRTHS_HEARD: u64 = 100_000;

// The GIL orders every use of these.
static NEXT_LOOK: AtomicU64 = AtomicU64::new(u64::MAX);
static BIRTHS_TO_HEAR: AtomicU64 = AtomicU64::new(0);
static USES_HEARD: AtomicU64 = AtomicU64::new(0);

/// Call it for each birth under a recorder, with the count of births.
pub(super) fn is_due(_py: Python<'_>, births: u64) -> bool {
    let is_due = births >= NEXT_LOOK.load(Relaxed);
    if is_due {
        // The look sets the real figure, unless its request is lost.
        schedule(births.saturating_mul(2));
    }
    is_due
}

/// Asks for a look at this count of births.
pub(crate) fn schedule(births: u64) {
    NEXT_LOOK.store(births, Relaxed);
}

/// Call it for each birth.
#[inline]
pub(super) fn hear_birth(py: Python<'_>) {
    #[cold]
    fn hear(py: Python<'_>) {
        BIRTHS_TO_HEAR.fetch_sub(1, Relaxed);
        if is_in_module_call(py) || cpython::is_inside(py, &["backward"]) {
            USES_HEARD.fetch_add(1, Relaxed);
            BIRTHS_TO_HEAR.store(0, Relaxed);
        }
    }
    if BIRTHS_TO_HEAR.load(Relaxed) > 0 {
        hear(py);
    }
}

/// Returns a count that will be higher next time if a model has been used meanwhile.
pub(crate) fn listen_for_model_use() -> u64 {
    BIRTHS_TO_HEAR.store(MOST_BIRTHS_HEARD, Relaxed);
    USES_HEARD.load(Relaxed)
}

pub(crate) fn is_in_module_call(py: Python<'_>) -> bool {
    cpython::is_inside(py, &MODULE_CALLS)
}
