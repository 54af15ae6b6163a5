//! State that the GIL guards, and the raw object operations that several modules need.

use std::cell::{Ref, RefCell, RefMut};
use std::ffi::{c_int, c_void};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

/// No borrow may be held while Python code runs: a finalizer could ask for it again.
pub(crate) struct Gil<T>(RefCell<T>);

// SAFETY: every access takes proof of the GIL, and free-threaded builds are refused.
unsafe impl<T> Sync for Gil<T> {}
// SAFETY: as above. One inside a Python object is dropped with the GIL held.
unsafe impl<T> Send for Gil<T> {}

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

#[inline]
pub(crate) fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}

#[inline]
pub(crate) fn reference_count(object: &Bound<'_, PyAny>) -> usize {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) as usize }
}

/// `isinstance` without `__instancecheck__` or `__class__`, so that no Python code runs.
#[inline]
pub(crate) fn is_a<T>(object: &Bound<'_, PyAny>, class: &Py<T>) -> bool {
    // SAFETY: both are alive, and callers pass a type as `class`.
    unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), class.as_ptr().cast()) != 0 }
}

#[inline]
pub(crate) fn has_flag(object: &Bound<'_, PyAny>, flags: std::ffi::c_ulong) -> bool {
    // SAFETY: an object keeps its type alive.
    unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) & flags != 0 }
}

/// Whether the collector can see into the object.
#[inline]
pub(crate) fn can_refer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::PyObject_IS_GC(object.as_ptr()) != 0 }
}

/// Calls `visit` once for each strong reference that the collector sees `object` hold.
/// `visit` must run no Python code.
pub(crate) fn each_referent<'py, F: FnMut(&Bound<'py, PyAny>)>(
    object: &Bound<'py, PyAny>,
    mut visit: F,
) {
    unsafe extern "C" fn forward<'py, F: FnMut(&Bound<'py, PyAny>)>(
        referent: *mut PyObject,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: `tp_traverse` runs under the GIL, with the closure that it was given.
        unsafe {
            if let Some(referent) = Borrowed::from_ptr_or_opt(Python::assume_attached(), referent) {
                (*visit.cast::<F>())(&referent);
            }
        }
        0
    }
    // SAFETY: the object is alive and of a collected type, and the closure outlives the call.
    unsafe {
        if let Some(traverse) = (*object.get_type_ptr()).tp_traverse.filter(|_| can_refer(object)) {
            traverse(object.as_ptr(), forward::<F>, (&raw mut visit).cast());
        }
    }
}

/// A strong reference from a weak one, unless the object is already being deallocated.
///
/// # Safety
/// The memory at `address` must still be an object's.
pub(crate) unsafe fn revive(py: Python<'_>, address: usize) -> Option<Bound<'_, PyAny>> {
    let object = address as *mut PyObject;
    // SAFETY: promised by the caller.
    unsafe { (ffi::Py_REFCNT(object) > 0).then(|| Bound::from_borrowed_ptr(py, object)) }
}

pub(crate) struct Member<'py> {
    pub(crate) name: &'py std::ffi::CStr,
    pub(crate) place: *mut *mut PyObject,
    /// Declared with `__slots__`, not by C code.
    pub(crate) is_slot: bool,
}

/// The fields of an object that hold other objects and have names.
pub(crate) fn members<'a>(object: &'a Bound<'_, PyAny>) -> Vec<Member<'a>> {
    const OBJECT: c_int = 6;
    let mut found = Vec::new();
    let mut class = object.get_type_ptr();
    // SAFETY: the object keeps its classes alive, and a member table ends with a null name.
    unsafe {
        while !class.is_null() {
            let is_heap_type = ffi::PyType_GetFlags(class) & ffi::Py_TPFLAGS_HEAPTYPE != 0;
            let mut member = (*class).tp_members;
            while let Some(definition) = member.as_ref().filter(|member| !member.name.is_null()) {
                if matches!(definition.type_code, OBJECT | ffi::Py_T_OBJECT_EX) {
                    found.push(Member {
                        name: std::ffi::CStr::from_ptr(definition.name),
                        place: object.as_ptr().byte_offset(definition.offset).cast(),
                        is_slot: is_heap_type && definition.type_code == ffi::Py_T_OBJECT_EX,
                    });
                }
                member = member.add(1);
            }
            class = (*class).tp_base;
        }
    }
    found
}

impl Member<'_> {
    pub(crate) fn holds(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the place is a field of the object that `members` borrowed.
        unsafe { *self.place == object.as_ptr() }
    }
}
