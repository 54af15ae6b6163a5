//! When `torcharena run` next looks at the program, and whether a model has run since it last did.

use pyo3::prelude::*;

use crate::python::cpython::{self, AnyThreadWithGil, Gil};

/// A frame of one of these functions is a module's call.
const MODULE_CALLS: [&str; 2] = ["_call_impl", "forward"];

struct Schedule {
    births: u64,
    has_run_a_module: bool,
}

// SAFETY: it holds only numbers.
unsafe impl AnyThreadWithGil for Schedule {}

static SCHEDULE: Gil<Schedule> = Gil::new(Schedule { births: u64::MAX, has_run_a_module: true });

/// Call it for each birth, with the count of births.
pub(super) fn is_due(py: Python<'_>, births: u64) -> bool {
    if !SCHEDULE.read(py).has_run_a_module && is_in_module_call(py) {
        SCHEDULE.write(py).has_run_a_module = true;
    }
    let next = &mut *SCHEDULE.write(py);
    let is_due = births >= next.births;
    if is_due {
        // The look sets the real figure, unless its request is lost.
        next.births = births.saturating_mul(2);
    }
    is_due
}

/// Asks for a look at this count of births. Says whether a module has run since the last call.
pub(crate) fn schedule(py: Python<'_>, births: u64) -> bool {
    let next = Schedule { births, has_run_a_module: false };
    std::mem::replace(&mut *SCHEDULE.write(py), next).has_run_a_module
}

pub(crate) fn is_in_module_call(py: Python<'_>) -> bool {
    cpython::is_inside(py, &MODULE_CALLS)
}
