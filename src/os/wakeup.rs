//! Wakes the one thread that waits for work, from any other or from a signal handler.

use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

/// A bare futex, since a signal handler may take no lock and a program may close any descriptor.
static IS_PENDING: AtomicU32 = AtomicU32::new(0);

pub(crate) fn send() {
    IS_PENDING.store(1, SeqCst);
    futex(libc::FUTEX_WAKE, 1, ptr::null());
}

/// Returns at once if a wakeup was sent since the last wait. It may return early.
pub(crate) fn wait(longest: Duration) {
    let timeout =
        libc::timespec { tv_sec: longest.as_secs() as _, tv_nsec: longest.subsec_nanos().into() };
    futex(libc::FUTEX_WAIT, 0, &timeout);
    IS_PENDING.store(0, SeqCst);
}

fn futex(operation: libc::c_int, value: u32, timeout: *const libc::timespec) {
    let operation = operation | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the word is a static, and the timeout is null or outlives the call.
    unsafe { libc::syscall(libc::SYS_futex, IS_PENDING.as_ptr(), operation, value, timeout) };
}

pub(crate) fn is_main_thread() -> bool {
    // SAFETY: neither has preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) == libc::c_long::from(libc::getpid()) }
}
