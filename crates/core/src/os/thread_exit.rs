//! Keeps `pthread_exit` from unwinding through Rust.
//!
//! Before 3.14, Python ends a daemon thread that way when it asks for the GIL during shutdown.
//! Rust's destructors would then run without the GIL, and `catch_unwind` would abort the process.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_void};
use std::ptr;

/// Room for libc's `_pthread_cleanup_buffer`.
type Buffer = [usize; 4];

unsafe extern "C" {
    fn _pthread_cleanup_push(
        buffer: *mut Buffer,
        routine: extern "C" fn(*mut c_void),
        argument: *mut c_void,
    );
    fn _pthread_cleanup_pop(buffer: *mut Buffer, execute: c_int);
}

#[derive(Default)]
struct Handler {
    buffer: UnsafeCell<Buffer>,
    /// Counted and not stacked, since greenlets drop guards in any order.
    guards: Cell<usize>,
}

thread_local! {
    /// glibc runs a handler once unwinding has passed its buffer, and one on the heap before any
    /// frame.
    static HANDLER: Box<Handler> = Box::default();
}

/// While it lives, a thread that is told to exit sleeps until the process ends, as from Python
/// 3.14.
pub struct ParkOnExit(*const Handler);

impl ParkOnExit {
    #[inline]
    pub fn new() -> Self {
        let push = |handler: &Handler| {
            if handler.guards.replace(handler.guards.get() + 1) == 0 {
                // SAFETY: the buffer is not in use, and stays in place until the last guard pops
                // it.
                unsafe { _pthread_cleanup_push(handler.buffer.get(), park, ptr::null_mut()) };
            }
            ptr::from_ref(handler)
        };
        Self(HANDLER.try_with(|handler| push(handler)).unwrap_or(ptr::null()))
    }
}

impl Drop for ParkOnExit {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: a guard is a local of its thread, so it goes before that thread's handler.
        let Some(handler) = (unsafe { self.0.as_ref() }) else { return };
        if handler.guards.replace(handler.guards.get() - 1) == 1 {
            // SAFETY: the first guard pushed it.
            unsafe { _pthread_cleanup_pop(handler.buffer.get(), 0) };
        }
    }
}

extern "C" fn park(_: *mut c_void) {
    loop {
        // SAFETY: it has no preconditions.
        unsafe { libc::pause() };
    }
}
