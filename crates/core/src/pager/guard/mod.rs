//! Keeps the program off a block for the moment in which its pages change.
//!
//! A `barrier` takes the access away. A thread that runs into it waits in the handler of `faults`.
//! The kernel would fail a system call instead, so `calls` has those announce their buffers first.
//!
//! Nothing here takes a lock or allocates, since any thread or signal handler may come this way.

mod barrier;
mod calls;
mod faults;
mod ranges;

use std::io;

pub(super) use barrier::{Barrier, is_in_use};
pub(super) use ranges::{Listed, Ranges};

use crate::os::interpose;

/// Makes a [`Wrapper`](crate::os::interpose::Wrapper) for a function that takes up to six words and
/// returns one. The body gets the arguments, and a closure that calls the original.
macro_rules! wrap {
    ($name:literal, |$arguments:pat_param, $call:ident| $body:expr) => {{
        type Function = extern "C-unwind" fn(usize, usize, usize, usize, usize, usize) -> usize;
        static ORIGINAL: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        // Cancelling a thread unwinds it from inside such a call.
        extern "C-unwind" fn wrapper(
            a: usize,
            b: usize,
            c: usize,
            d: usize,
            e: usize,
            f: usize,
        ) -> usize {
            let original = ORIGINAL.load(std::sync::atomic::Ordering::Relaxed);
            // SAFETY: on x86-64 these all go in registers, so a function that takes fewer ignores
            // the rest.
            let original = unsafe { std::mem::transmute::<usize, Function>(original) };
            let $call = |[a, b, c, d, e, f]: [usize; 6]| original(a, b, c, d, e, f);
            let $arguments = [a, b, c, d, e, f];
            $body
        }
        $crate::os::interpose::Wrapper {
            name: $name,
            function: wrapper as Function as usize,
            original: &ORIGINAL,
        }
    }};
}
pub(super) use wrap;

/// Call it once, before the first barrier.
pub(super) fn install() -> io::Result<()> {
    faults::catch()?;
    let wrappers: Vec<_> = faults::wrappers().into_iter().chain(calls::wrappers()).collect();
    // SAFETY: each wrapper does what its function does, and this library is never unloaded.
    unsafe { interpose::install(&wrappers) }
}

/// For the child of a `fork`, which has none of the threads that were in calls.
pub(super) fn start_child() {
    barrier::forget_calls();
    faults::claim_for_this_process();
}
