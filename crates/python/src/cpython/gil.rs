//! State that the GIL guards.

use std::cell::{Ref, RefCell, RefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::ffi;
use pyo3::prelude::*;
use torcharena_core::os::thread_exit::ParkOnExit;

/// No borrow may be held while Python code runs: a finalizer could ask for it again.
pub struct Gil<T>(RefCell<T>);

// SAFETY: every access takes proof of the GIL, free-threaded builds are refused, and the
// constructors see to it that no one thread owns the value.
unsafe impl<T> Sync for Gil<T> {}
// SAFETY: as above. One inside a Python object is dropped with the GIL held.
unsafe impl<T> Send for Gil<T> {}

impl<T: Send> Gil<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }
}

impl<T> Gil<T> {
    /// For state with `Rc`s in it.
    ///
    /// # Safety
    /// Their counts must change only under the GIL. Nothing that a `T` can hold may belong to one
    /// thread, as an owner token or a frame does.
    pub const unsafe fn with_counts(value: T) -> Self {
        Self(RefCell::new(value))
    }

    #[inline]
    pub fn read(&self, _py: Python<'_>) -> Ref<'_, T> {
        self.0.borrow()
    }

    #[inline]
    pub fn write(&self, _py: Python<'_>) -> RefMut<'_, T> {
        self.0.borrow_mut()
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut()
    }
}

/// Keeps the collector, and so every finalizer that it would run, from starting.
pub struct CollectorPaused(bool);

impl CollectorPaused {
    pub fn new(_py: Python<'_>) -> Self {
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

pub fn collector_is_enabled(_py: Python<'_>) -> bool {
    // SAFETY: the GIL is held.
    unsafe { ffi::PyGC_IsEnabled() != 0 }
}

pub fn is_main_interpreter(_py: Python<'_>) -> bool {
    // SAFETY: the GIL is held.
    unsafe { ffi::PyInterpreterState_Get() == ffi::PyInterpreterState_Main() }
}

pub fn is_shutting_down() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ffi::Py_IsInitialized() == 0 }
}

/// Runs `work` for a C caller, so that neither a panic nor the thread's end unwinds out of it.
/// Gives `None` after a panic, and once the interpreter is shutting down.
pub fn from_hook<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    let _parking = ParkOnExit::new();
    catch_unwind(AssertUnwindSafe(|| Python::try_attach(work))).ok().flatten()
}

/// As [`from_hook`], for after a call that may have failed. Its exception is set aside meanwhile.
pub fn after_call(work: impl FnOnce(Python<'_>)) {
    from_hook(|py| {
        let error = PyErr::take(py);
        work(py);
        if let Some(error) = error {
            error.restore(py);
        }
    });
}

/// As [`after_call`], for a thread that libtorch has taken the GIL from. PyO3 does not know that,
/// and would go on without it if Rust code were further up the stack.
pub fn taking_the_gil<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    if is_shutting_down() {
        return None;
    }
    let (_parking, mut result) = (ParkOnExit::new(), None);
    // SAFETY: any thread may call it, and `after_call` does not unwind.
    unsafe {
        let state = ffi::PyGILState_Ensure();
        after_call(|py| result = Some(work(py)));
        ffi::PyGILState_Release(state);
    }
    result
}

/// As [`from_hook`], but it never waits for the GIL: without it, it gives `None`.
pub fn if_gil_is_held<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    unsafe extern "C" {
        safe fn ta_holds_gil() -> bool;
    }
    ta_holds_gil().then(|| from_hook(work))?
}
