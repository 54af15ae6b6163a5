//! What happens when a thread first calls the library, at each later call, and as it ends.
//!
//! During a backward pass, autograd's threads work for its caller, and may use its handles.

use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::os::generation::Generation;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_core::scope::{Owner, ReleaseQueue};

use super::payload::Payload;
use crate::arenas::{current, loans};
use crate::cpython::{Gil, ThisThread, from_hook};
use crate::host::ArenaError;
use crate::release;

type Queue = Arc<ReleaseQueue<Payload>>;

/// By thread.
static QUEUES: Gil<FxHashMap<usize, Queue>> = Gil::new(FxHashMap::with_hasher(FxBuildHasher));

/// Lives in the thread's state, so that it is dropped as the thread ends.
#[pyclass(frozen)]
struct Sentinel {
    thread: usize,
    generation: Generation,
}

impl Drop for Sentinel {
    fn drop(&mut self) {
        // After a fork and at exit, one thread clears the states of all.
        if self.thread == current::thread_id() && !self.generation.is_inherited() {
            from_hook(|py| {
                own_queue(py).inspect(|queue| release_all(py, queue.close()));
                QUEUES.write(py).remove(&self.thread);
                current::unregister_thread(py);
            });
        }
    }
}

#[inline]
pub fn register(py: Python<'_>) -> PyResult<()> {
    if current::thread_id() == 0 { register_new(py) } else { Ok(()) }
}

#[cold]
fn register_new(py: Python<'_>) -> PyResult<()> {
    let storage = ThisThread::storage(py)
        .ok_or_else(|| ArenaError::new_err("this thread has no Python state"))?;
    current::register_thread(py);
    let sentinel = Sentinel { thread: current::thread_id(), generation: Generation::current() };
    storage.set_item("torcharena.sentinel", sentinel)
}

pub fn release_queue(py: Python<'_>) -> PyResult<Queue> {
    register(py)?;
    let mut queues = QUEUES.write(py);
    Ok(queues.entry(current::thread_id()).or_insert_with(ReleaseQueue::for_this_thread).clone())
}

/// The queue of the thread whose backward pass is running this code.
pub(super) fn employer(py: Python<'_>) -> Option<Queue> {
    QUEUES.read(py).get(&loans::lender_thread(py)?).cloned()
}

/// The queue for a new handle. A value that a hook owns is its caller's, as it would be on the
/// CPU. A resource is freed where it was made, since its library may need that.
pub(super) fn home_for(py: Python<'_>, is_value: bool) -> PyResult<Queue> {
    employer(py).filter(|_| is_value).map_or_else(|| release_queue(py), Ok)
}

/// Every public function starts with it, and holds the result until it returns.
#[inline]
pub fn begin_call(py: Python<'_>) -> PyResult<ParkOnExit> {
    let parking = ParkOnExit::new();
    run_deferred(py).map(|()| parking)
}

/// Runs the releases that had to wait.
#[inline]
pub fn run_deferred(py: Python<'_>) -> PyResult<()> {
    if QUEUES.read(py).get(&current::thread_id()).is_some_and(|queue| queue.has_values()) {
        release_queued(py);
    }
    release::finish_pending(py)
}

pub fn release_queued(py: Python<'_>) {
    own_queue(py).inspect(|queue| release_all(py, queue.drain()));
}

fn own_queue(py: Python<'_>) -> Option<Queue> {
    QUEUES.read(py).get(&current::thread_id()).cloned()
}

/// The caller did not ask for these releases, so it does not get their errors.
fn release_all(py: Python<'_>, owners: Vec<Owner<Payload>>) {
    for error in owners.into_iter().filter_map(|owner| owner.release().err()) {
        error.write_unraisable(py, None);
    }
}
