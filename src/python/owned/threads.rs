//! What happens when a thread first calls the library, at each later call, and as it ends.
//!
//! During a backward pass, autograd's threads work for its caller, and may use its handles.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::payload::Payload;
use crate::os::thread_exit::ParkOnExit;
use crate::python::cpython::{
    AnyThreadWithGil, AroundMethod, Gil, Original, ThisThread, from_hook, hook_method,
};
use crate::python::host::{ArenaError, host};
use crate::python::release;
use crate::python::tracking::generation::Generation;
use crate::python::tracking::{current, lend_to_passes, loans};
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
    follow_backward_passes(py)?;
    let mut queues = QUEUES.write(py);
    Ok(queues.0.entry(current::thread_id()).or_insert_with(ReleaseQueue::for_this_thread).clone())
}

/// The queue of the thread whose backward pass is running this code.
pub(super) fn employer(py: Python<'_>) -> Option<Queue> {
    QUEUES.read(py).0.get(&loans::lender_thread(py)?).cloned()
}

/// The queue for a new handle. A value that a hook owns is its caller's, as it would be on the
/// CPU. A resource is freed where it was made, since its library may need that.
pub(super) fn home_for(py: Python<'_>, is_value: bool) -> PyResult<Queue> {
    employer(py).filter(|_| is_value).map_or_else(|| release_queue(py), Ok)
}

/// A program with handles needs this even if it never opens an arena.
fn follow_backward_passes(py: Python<'_>) -> PyResult<()> {
    static FOLLOWS: AtomicBool = AtomicBool::new(false);
    if !FOLLOWS.load(Relaxed) {
        lend_to_passes(py)?;
        hook_method::<AfterPass>(host(py).engine.bind(py))?;
        FOLLOWS.store(true, Relaxed);
    }
    Ok(())
}

/// Frees the resources that a pass's hooks closed, now that their own thread is back.
struct AfterPass;

impl AroundMethod for AfterPass {
    const NAME: &str = "run_backward";
    type Note = ();

    fn original() -> &'static Original {
        static ORIGINAL: Original = Original::new();
        &ORIGINAL
    }

    /// A hook may make a handle for a caller that has none yet.
    fn before(engine: &Bound<'_, PyAny>, _arguments: &Bound<'_, PyTuple>) -> PyResult<()> {
        release_queue(engine.py()).map(drop)
    }

    fn after(engine: &Bound<'_, PyAny>, (): (), _has_failed: bool) {
        release_queued(engine.py());
    }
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
