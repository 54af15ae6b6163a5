//! Lets a step that is out of room wait for another thread's report, which holds all that it sees.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// An onlooker may itself be waiting for something that the step holds.
const PATIENCE: Duration = Duration::from_secs(30);

static PRESENT: AtomicUsize = AtomicUsize::new(0);
static GONE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ON_THIS_THREAD: Cell<usize> = const { Cell::new(0) };
}

/// While it lives, its thread may hold other threads' tensors for a moment.
pub(crate) struct Onlooker(PhantomData<*const ()>);

impl Onlooker {
    pub(crate) fn new() -> Self {
        ON_THIS_THREAD.set(ON_THIS_THREAD.get() + 1);
        PRESENT.fetch_add(1, SeqCst);
        Self(PhantomData)
    }
}

impl Drop for Onlooker {
    fn drop(&mut self) {
        ON_THIS_THREAD.set(ON_THIS_THREAD.get() - 1);
        GONE.fetch_add(1, SeqCst);
        PRESENT.fetch_sub(1, SeqCst);
    }
}

/// Repeats a `search` that finds nothing while an onlooker is about.
pub(super) fn without_onlookers<E>(search: impl Fn() -> Result<bool, E>) -> Result<bool, E> {
    let (deadline, is_watched) = (Instant::now() + PATIENCE, || PRESENT.load(SeqCst) > 0);
    loop {
        let gone = GONE.load(SeqCst);
        if search()? {
            return Ok(true);
        }
        let was_watched = is_watched() || GONE.load(SeqCst) != gone;
        if !was_watched || ON_THIS_THREAD.get() > 0 || Instant::now() > deadline {
            return Ok(false);
        }
        while is_watched() && Instant::now() <= deadline {
            thread::sleep(Duration::from_micros(200));
        }
    }
}
