//! State that the GIL guards.

use std::cell::{Ref, RefCell, RefMut};

use pyo3::ffi;
use pyo3::prelude::*;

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
