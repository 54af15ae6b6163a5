//! Wakes the one thread that waits for work, from any other or from a signal handler.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags};
use rustix::{process::getpid, thread::gettid};

/// A bare futex, since a signal handler may take no lock and a program may close any descriptor.
static IS_PENDING: AtomicU32 = AtomicU32::new(0);

pub fn send() {
    IS_PENDING.store(1, SeqCst);
    _ = futex::wake(&IS_PENDING, Flags::PRIVATE, 1);
}

/// Returns at once if a wakeup was sent since the last wait. It may return early. Says whether one
/// was sent.
pub fn wait(longest: Duration) -> bool {
    _ = futex::wait(&IS_PENDING, Flags::PRIVATE, 0, longest.try_into().ok().as_ref());
    IS_PENDING.swap(0, SeqCst) == 1
}

pub fn is_main_thread() -> bool {
    gettid() == getpid()
}
