//! Lets a step that is out of room wait for another thread's report, which holds all that it sees.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use crate::os::process::at_every_fork;

static PRESENT: AtomicUsize = AtomicUsize::new(0);
static GONE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ON_THIS_THREAD: Cell<usize> = const { Cell::new(0) };
}

/// While it lives, its thread may hold other threads' tensors for a moment.
pub struct CensusGuard(PhantomData<*const ()>);

impl CensusGuard {
    /// An onlooker may itself be waiting for something that the waiter holds.
    pub const PATIENCE: Duration = Duration::from_secs(30);

    /// Whether one is on another thread, and none on this one.
    pub fn is_elsewhere() -> bool {
        ON_THIS_THREAD.get() == 0 && PRESENT.load(SeqCst) > 0
    }

    /// Waits for that to end, and says whether it did in time.
    pub fn wait_until(deadline: Instant) -> bool {
        while Self::is_elsewhere() && Instant::now() < deadline {
            thread::sleep(Duration::from_micros(200));
        }
        !Self::is_elsewhere()
    }

    pub fn new() -> Self {
        ON_THIS_THREAD.set(ON_THIS_THREAD.get() + 1);
        PRESENT.fetch_add(1, SeqCst);
        Self(PhantomData)
    }
}

impl Drop for CensusGuard {
    fn drop(&mut self) {
        ON_THIS_THREAD.set(ON_THIS_THREAD.get() - 1);
        GONE.fetch_add(1, SeqCst);
        PRESENT.fetch_sub(1, SeqCst);
    }
}

/// Repeats a `search` that finds nothing while an onlooker is about.
pub(super) fn without_onlookers<E>(search: impl Fn() -> Result<bool, E>) -> Result<bool, E> {
    let deadline = Instant::now() + CensusGuard::PATIENCE;
    loop {
        let gone = GONE.load(SeqCst);
        if search()? {
            return Ok(true);
        }
        let was_watched = CensusGuard::is_elsewhere() || GONE.load(SeqCst) != gone;
        if !was_watched || Instant::now() > deadline || !CensusGuard::wait_until(deadline) {
            return Ok(false);
        }
    }
}

at_every_fork!(None, None, Some(in_child));

extern "C" fn in_child() {
    PRESENT.store(ON_THIS_THREAD.get(), SeqCst);
}
