//! What happens when a thread first calls the library, at each later call, and as it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::python::cpython::gil::Gil;
use crate::python::host::ArenaError;
use crate::python::owned::payload::Held;
use crate::python::release::in_use::Patience;
use crate::python::release::tombstone;
use crate::python::tracking::arena::GENERATION;
use crate::python::tracking::current;
use crate::scope::Home;

/// By lane.
static HOMES: Gil<FxHashMap<usize, Arc<Home<Held>>>> =
    Gil::new(FxHashMap::with_hasher(FxBuildHasher));

/// Lives in the thread's state, which Python clears on that thread before `join` returns.
#[pyclass(frozen)]
struct Sentinel {
    lane: usize,
    generation: u64,
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        // After a fork and at exit, one thread clears the states of all.
        if self.lane == current::id() && self.generation == GENERATION.load(Relaxed) {
            Python::try_attach(|py| {
                drain(py, true);
                HOMES.write(py).remove(&self.lane);
                current::destroy(py);
            });
        }
    }
}

#[inline]
pub(crate) fn register(py: Python<'_>) -> PyResult<()> {
    if current::id() == 0 { register_new(py) } else { Ok(()) }
}

#[cold]
fn register_new(py: Python<'_>) -> PyResult<()> {
    // SAFETY: the GIL is held, and the thread's state keeps its dictionary alive.
    let state = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyThreadState_GetDict()) };
    let state = state.ok_or_else(|| ArenaError::new_err("this thread has no Python state"))?;
    current::create(py);
    let sentinel = Sentinel { lane: current::id(), generation: GENERATION.load(Relaxed) };
    state.set_item("torcharena.sentinel", sentinel)
}

pub(crate) fn home(py: Python<'_>) -> PyResult<Arc<Home<Held>>> {
    register(py)?;
    Ok(HOMES.write(py).entry(current::id()).or_insert_with(Home::here).clone())
}

/// Runs the releases that had to wait. Every public function starts with it.
#[inline]
pub(crate) fn catch_up(py: Python<'_>) -> PyResult<()> {
    if HOMES.read(py).get(&current::id()).is_some_and(|home| home.has_mail()) {
        drain(py, false);
    }
    tombstone::finish_waiting(py, Patience::Routine)
}

/// The call that drains the queue did not ask for these frees, so it does not get their errors.
pub(crate) fn drain(py: Python<'_>, for_the_last_time: bool) {
    let home = HOMES.read(py).get(&current::id()).cloned();
    for owner in home.map(|home| home.collect(for_the_last_time)).unwrap_or_default() {
        if let Err(error) = owner.release() {
            error.write_unraisable(py, None);
        }
    }
}
