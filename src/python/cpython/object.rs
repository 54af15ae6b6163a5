//! Looks into objects without running any Python code.

use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_ulong, c_void};

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction};

unsafe extern "C" {
    fn ta_instance_dict(object: *mut PyObject) -> *mut *mut PyObject;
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
fn has_flag(object: &Bound<'_, PyAny>, flags: c_ulong) -> bool {
    // SAFETY: an object keeps its type alive.
    unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) & flags != 0 }
}

/// The name of the object's class, which for one written in C includes its module.
pub(crate) fn class_name<'a>(object: &'a Bound<'_, PyAny>) -> Cow<'a, str> {
    // SAFETY: the object keeps its class alive, and callers run no code that could rename it.
    unsafe { CStr::from_ptr((*object.get_type_ptr()).tp_name) }.to_string_lossy()
}

/// The addresses of a function's globals and builtins.
pub(crate) fn namespaces_of(function: &Bound<'_, PyFunction>) -> [usize; 2] {
    let py = function.py();
    [pyo3::intern!(py, "__globals__"), pyo3::intern!(py, "__builtins__")]
        .map(|name| function.getattr(name).map_or(0, |namespace| address(&namespace)))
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

pub(crate) struct Field<'py> {
    pub(crate) name: &'py CStr,
    pub(super) place: *mut *mut PyObject,
    /// Declared with `__slots__`, not by C code.
    pub(super) is_slot: bool,
}

/// The fields of an object that hold other objects and have names.
pub(crate) fn fields<'a>(object: &'a Bound<'_, PyAny>) -> Vec<Field<'a>> {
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
                    found.push(Field {
                        name: CStr::from_ptr(definition.name),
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

impl Field<'_> {
    pub(crate) fn holds(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the place is a field of the object that `fields` borrowed.
        unsafe { *self.place == object.as_ptr() }
    }
}

/// Whether instances of its class take part in garbage collection. Quicker than [`can_refer`].
#[inline]
pub(crate) fn is_of_collected_class(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_HAVE_GC)
}

pub(super) fn is_of_heap_class(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_HEAPTYPE)
}

/// A list, tuple, dictionary or set, subclasses included, or a closure's cell.
pub(crate) fn is_builtin_container(object: &Bound<'_, PyAny>) -> bool {
    let flags = ffi::Py_TPFLAGS_LIST_SUBCLASS
        | ffi::Py_TPFLAGS_TUPLE_SUBCLASS
        | ffi::Py_TPFLAGS_DICT_SUBCLASS;
    // SAFETY: the object is alive.
    has_flag(object, flags)
        || unsafe { ffi::PyAnySet_Check(object.as_ptr()) | ffi::PyCell_Check(object.as_ptr()) != 0 }
}

/// Whether its class derives from `Sequence` or `Mapping`, or is registered as one.
pub(crate) fn is_sequence_or_mapping(object: &Bound<'_, PyAny>) -> bool {
    const SEQUENCE_OR_MAPPING: c_ulong = 1 << 5 | 1 << 6;
    has_flag(object, SEQUENCE_OR_MAPPING)
}

/// An object's `__dict__`, read without running a descriptor.
pub(crate) fn instance_dict<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyDict>> {
    // SAFETY: the object is alive; the result is null, or points to null or to its dictionary.
    let dict = unsafe {
        Bound::from_borrowed_ptr_or_opt(object.py(), *ta_instance_dict(object.as_ptr()).as_ref()?)
    };
    dict?.cast_into().ok()
}

/// Whether code that holds no reference to the object may still be handed it: by its finalizer,
/// or by a weak reference.
pub(crate) fn has_finalizer_or_weak_references(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object keeps its class alive, which says where its weak references are listed.
    unsafe {
        let class = &*object.get_type_ptr();
        let first_weak =
            object.as_ptr().byte_offset(class.tp_weaklistoffset).cast::<*mut PyObject>();
        class.tp_finalize.is_some()
            || class.tp_del.is_some()
            || (class.tp_weaklistoffset != 0 && !(*first_weak).is_null())
    }
}
