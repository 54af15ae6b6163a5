//! What happens when a thread first calls the library, at each later call, and as it ends.

use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::payload::Payload;
use crate::os::thread_exit::ParkOnExit;
use crate::python::cpython::{AnyThreadWithGil, Gil, ThisThread, from_hook};
use crate::python::host::ArenaError;
use crate::python::release;
use crate::python::tracking::current;
use crate::python::tracking::generation::Generation;
use crate::scope::{Owner, ReleaseQueue};

type Queue = Arc<ReleaseQueue<Payload>>;

/// By thread.
struct Queues(FxHashMap<usize, Queue>);

// SAFETY: a queue is `Send`, and gives out owner tokens only on its own thread.
unsafe impl AnyThreadWithGil for Queues {}

static QUEUES: Gil<Queues> = Gil::new(Queues(FxHashMap::with_hasher(FxBuildHasher)));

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
                QUEUES.write(py).0.remove(&self.thread);
                current::unregister_thread(py);
            });
        }
    }
}

#[inline]
pub(crate) fn register(py: Python<'_>) -> PyResult<()> {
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

pub(super) fn release_queue(py: Python<'_>) -> PyResult<Queue> {
    register(py)?;
    let mut queues = QUEUES.write(py);
    Ok(queues.0.entry(current::thread_id()).or_insert_with(ReleaseQueue::for_this_thread).clone())
}

/// Every public function starts with it, and holds the result until it returns.
#[inline]
pub(crate) fn begin_call(py: Python<'_>) -> PyResult<ParkOnExit> {
    let parking = ParkOnExit::new();
    run_deferred(py).map(|()| parking)
}

/// Runs the releases that had to wait.
#[inline]
pub(crate) fn run_deferred(py: Python<'_>) -> PyResult<()> {
    if QUEUES.read(py).0.get(&current::thread_id()).is_some_and(|queue| queue.has_values()) {
        release_queued(py);
    }
    release::finish_pending(py)
}

pub(crate) fn release_queued(py: Python<'_>) {
    own_queue(py).inspect(|queue| release_all(py, queue.drain()));
}

fn own_queue(py: Python<'_>) -> Option<Queue> {
    QUEUES.read(py).0.get(&current::thread_id()).cloned()
}

/// The caller did not ask for these releases, so it does not get their errors.
fn release_all(py: Python<'_>, owners: Vec<Owner<Payload>>) {
    for error in owners.into_iter().filter_map(|owner| owner.release().err()) {
        error.write_unraisable(py, None);
    }
}
