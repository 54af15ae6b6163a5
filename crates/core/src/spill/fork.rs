//! Lets a forked child go on with all that it inherits.
//!
//! `fork` waits until no thread holds one of our locks.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use derive_more::{Deref, DerefMut};

use crate::os::process::at_every_fork;

static BUSY_THREADS: AtomicUsize = AtomicUsize::new(0);
static FORKING_THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

/// Holds `fork` back. The forking thread has the GIL and perhaps the pool's locks, so the holder
/// must not call Python, nor allocate or free a tensor's memory.
pub(super) struct Busy(PhantomData<*const ()>);

impl Busy {
    pub(super) fn new() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            BUSY_THREADS.fetch_add(1, SeqCst);
            while FORKING_THREADS.load(SeqCst) > 0 {
                BUSY_THREADS.fetch_sub(1, SeqCst);
                wait_for_zero(&FORKING_THREADS);
                BUSY_THREADS.fetch_add(1, SeqCst);
            }
        }
        Self(PhantomData)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        if DEPTH.replace(DEPTH.get() - 1) == 1 {
            BUSY_THREADS.fetch_sub(1, SeqCst);
        }
    }
}

/// Whether this thread holds one of our locks.
#[cfg(test)]
pub(super) fn is_busy() -> bool {
    DEPTH.get() > 0
}

/// A lock that no child inherits taken.
#[derive(Deref, DerefMut)]
pub(super) struct Guard<'a, T> {
    #[deref(forward)]
    #[deref_mut(forward)]
    guard: MutexGuard<'a, T>,
    _busy: Busy,
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> Guard<'_, T> {
    Guard { _busy: Busy::new(), guard: mutex.lock().unwrap_or_else(PoisonError::into_inner) }
}

/// It polls, since a condition variable would have a lock of its own to inherit.
fn wait_for_zero(count: &AtomicUsize) {
    while count.load(SeqCst) > 0 {
        thread::sleep(Duration::from_micros(100));
    }
}

at_every_fork!(Some(before_fork), Some(in_parent), Some(in_child));

extern "C" fn before_fork() {
    FORKING_THREADS.fetch_add(1, SeqCst);
    wait_for_zero(&BUSY_THREADS);
}

extern "C" fn in_parent() {
    FORKING_THREADS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKING_THREADS.store(0, SeqCst);
    BUSY_THREADS.store(0, SeqCst);
}
