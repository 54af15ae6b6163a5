//! Loading, `fork` and background threads.

use std::ffi::{CStr, c_void};
use std::{io, mem, panic, ptr};

use rustix::process::{Signal, set_parent_process_death_signal};

type Handler = Option<unsafe extern "C" fn()>;

/// Registers handlers that run on the forking thread, around every `fork`.
pub fn at_fork(before: Handler, in_parent: Handler, in_child: Handler) {
    // SAFETY: the handlers are functions of this library, which is never unloaded.
    unsafe { libc::pthread_atfork(before, in_parent, in_child) };
}

/// Calls [`at_fork`] as the library loads, before any thread can call into it. At first use it
/// would be too late for a `fork` that another thread had already begun.
macro_rules! at_every_fork {
    ($before:expr, $in_parent:expr, $in_child:expr) => {
        extern "C" fn register() {
            $crate::os::process::at_fork($before, $in_parent, $in_child);
        }
        // SAFETY: the loader calls each entry of this section, and the entry is a C function.
        #[unsafe(link_section = ".init_array")]
        #[used]
        static AT_LOAD: extern "C" fn() = register;
    };
}
pub(crate) use at_every_fork;

/// Starts a detached thread that takes no signals, so that Ctrl-C still wakes the program's own.
///
/// A `std::thread` takes process-wide locks as it starts and ends. A `fork` at that moment would
/// leave them taken in the child, though the program itself had started no thread.
pub(crate) fn spawn_background(name: &'static CStr, work: fn()) -> bool {
    type Job = (&'static CStr, fn());

    extern "C" fn run(job: *mut c_void) -> *mut c_void {
        // SAFETY: the job was boxed for this thread alone.
        let (name, work) = *unsafe { Box::from_raw(job.cast::<Job>()) };
        // SAFETY: the name ends with a zero. One that is too long is only refused.
        unsafe { libc::pthread_setname_np(libc::pthread_self(), name.as_ptr()) };
        drop(panic::catch_unwind(work));
        ptr::null_mut()
    }

    let job = Box::into_raw(Box::<Job>::new((name, work)));
    // SAFETY: the sets and the id are written before they are read, the caller's mask is put back,
    // and the job is freed here only if no thread got it.
    unsafe {
        let (mut all, mut previous, mut thread) = (mem::zeroed(), mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        let has_started = libc::pthread_create(&mut thread, ptr::null(), run, job.cast()) == 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous, ptr::null_mut());
        if has_started {
            libc::pthread_detach(thread);
        } else {
            drop(Box::from_raw(job));
        }
        has_started
    }
}

/// Tells the calling thread from the others that are alive, in one instruction.
#[inline]
pub fn thread_id() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// It runs at `exit`, before the destructors of the libraries that are loaded already.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a function of this library, which is never unloaded.
    unsafe { libc::atexit(handler) };
}

/// Has the kernel kill this process when its parent ends. It lasts through `exec`.
pub fn die_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}
