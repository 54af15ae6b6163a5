//! Hears of every backward pass, whether Python, TorchScript or C++ starts it.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use super::graph::Edge;
use super::object::Raise;
use crate::message::{Thrown, caught, checked};
use crate::patch::{PATCHER, Patcher};

/// Both run on the thread that starts the pass, without the GIL.
pub trait AroundPass: Sized {
    /// `Ok(None)` lets the pass run unobserved.
    fn begin(roots: Vec<Edge>) -> Result<Option<Self>, Refused>;
    fn end(self);
    /// Sets the Python error for a pass that was refused. It has the GIL, and must not panic.
    fn raise();
}

pub struct Refused;

/// Mirrors `Watcher` in passes.cpp.
#[repr(C)]
struct Watcher {
    begin: unsafe extern "C" fn(*const NonNull<c_void>, usize, &mut *mut c_void) -> bool,
    end: unsafe extern "C" fn(*mut c_void),
    refuse: Raise,
}

shim! {
    fn ta_watch_passes(patcher: &Patcher, watcher: &Watcher) -> *const std::ffi::c_char;
}

/// Call it once.
pub fn watch<P: AroundPass>() -> Result<(), Thrown> {
    let watcher = Watcher { begin: begin::<P>, end: end::<P>, refuse: refuse::<P> };
    // SAFETY: the callbacks may be called from any thread, for the life of the process.
    unsafe { checked(ta_watch_passes(&PATCHER, &watcher)) }
}

unsafe extern "C" fn begin<P: AroundPass>(
    roots: *const NonNull<c_void>,
    count: usize,
    note: &mut *mut c_void,
) -> bool {
    // SAFETY: the shim passes this many live edges.
    let roots = unsafe { slice::from_raw_parts(roots, count).iter().map(|&it| Edge::copy_of(it)) };
    match caught(|| P::begin(roots.collect())) {
        Some(Err(Refused)) => return false,
        Some(Ok(Some(pass))) => *note = Box::into_raw(Box::new(pass)).cast(),
        Some(Ok(None)) | None => {}
    }
    true
}

unsafe extern "C" fn end<P: AroundPass>(note: *mut c_void) {
    if !note.is_null() {
        // SAFETY: `begin` boxed it, and the shim gives it back once.
        let pass = unsafe { Box::from_raw(note.cast::<P>()) };
        caught(|| pass.end());
    }
}

extern "C" fn refuse<P: AroundPass>(_subject: *const c_void) {
    P::raise();
}
