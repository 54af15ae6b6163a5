//! State that the GIL guards.

use std::cell::{Ref, RefCell, RefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::os::thread_exit::ParkOnExit;

/// No borrow may be held while Python code runs: a finalizer could ask for it again.
pub(crate) struct Gil<T>(RefCell<T>);

/// State that any thread may use and drop while it holds the GIL.
///
/// # Safety
/// Nothing in it may belong to one thread, as an owner token or a frame does. It may hold `Rc`s
/// whose counts change only under the GIL.
pub(crate) unsafe trait AnyThreadWithGil {}

// SAFETY: every access takes proof of the GIL, and free-threaded builds are refused.
unsafe impl<T: AnyThreadWithGil> Sync for Gil<T> {}
// SAFETY: as above. One inside a Python object is dropped with the GIL held.
unsafe impl<T: AnyThreadWithGil> Send for Gil<T> {}

impl<T> Gil<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    pub(crate) fn read(&self, _py: Python<'_>) -> Ref<'_, T> {
        self.0.borrow()
    }

    #[inline]
    pub(crate) fn write(&self, _py: Python<'_>) -> RefMut<'_, T> {
        self.0.borrow_mut()
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

/// Keeps the collector, and so every finalizer that it would run, from starting.
pub(crate) struct CollectorPaused(bool);

impl CollectorPaused {
    pub(crate) fn new(_py: Python<'_>) -> Self {
        // SAFETY: the GIL is held.
        Self(unsafe { ffi::PyGC_Disable() } != 0)
    }
}

impl Drop for CollectorPaused {
    fn drop(&mut self) {
        if self.0 {
            // SAFETY: the guard is dropped under the GIL that made it.
            unsafe { ffi::PyGC_Enable() };
        }
    }
}

pub(crate) fn collector_is_enabled(_py: Python<'_>) -> bool {
    // SAFETY: the GIL is held.
    unsafe { ffi::PyGC_IsEnabled() != 0 }
}

pub(crate) fn is_shutting_down() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ffi::Py_IsInitialized() == 0 }
}

/// Runs `work` for a C caller, so that neither a panic nor the thread's end unwinds out of it.
/// Gives `None` after a panic, and once the interpreter is shutting down.
pub(crate) fn from_hook<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    let _parking = ParkOnExit::new();
    catch_unwind(AssertUnwindSafe(|| Python::try_attach(work))).ok().flatten()
}

/// As [`from_hook`], for after a call that may have failed. Its exception is set aside meanwhile.
pub(super) fn after_call(work: impl FnOnce(Python<'_>)) {
    from_hook(|py| {
        let error = PyErr::take(py);
        work(py);
        if let Some(error) = error {
            error.restore(py);
        }
    });
}

/// As [`from_hook`], but it never waits for the GIL: without it, it gives `None`.
pub(crate) fn if_gil_is_held<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    unsafe extern "C" {
        safe fn ta_holds_gil() -> bool;
    }
    ta_holds_gil().then(|| from_hook(work))?
}
