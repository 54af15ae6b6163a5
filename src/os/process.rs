//! `fork` and background threads.

use std::{mem, ptr, thread};

/// Registers handlers that run on the forking thread, around every `fork`.
pub(crate) fn at_fork(
    before: Option<unsafe extern "C" fn()>,
    in_parent: Option<unsafe extern "C" fn()>,
    in_child: Option<unsafe extern "C" fn()>,
) {
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(before, in_parent, in_child) };
}

/// Starts a detached thread that takes no signals, so that Ctrl-C still wakes the program's own.
pub(crate) fn spawn_background(name: &str, work: fn()) -> bool {
    // SAFETY: both sets are written before they are read, and the caller's mask is put back.
    unsafe {
        let (mut all, mut previous) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        let spawned = thread::Builder::new().name(name.into()).spawn(work).is_ok();
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
        spawned
    }
}
