//! Looks into objects without running any Python code.

use std::borrow::Cow;
use std::ffi::{CStr, c_int, c_ulong, c_void};
use std::ptr::null_mut;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyFunction, PyList, PyString, PyTuple};

use super::first_use::interned;

unsafe extern "C" {
    fn _PyObject_GetDictPtr(object: *mut PyObject) -> *mut *mut PyObject;
}

#[inline]
pub fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}

#[inline]
pub fn reference_count(object: &Bound<'_, PyAny>) -> usize {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) as usize }
}

/// `isinstance` without `__instancecheck__` or `__class__`, so that no Python code runs.
#[inline]
pub fn is_a<T>(object: &Bound<'_, PyAny>, class: &Py<T>) -> bool {
    // SAFETY: both are alive, and callers pass a type as `class`.
    unsafe { ffi::PyObject_TypeCheck(object.as_ptr(), class.as_ptr().cast()) != 0 }
}

#[inline]
fn has_flag(object: &Bound<'_, PyAny>, flags: c_ulong) -> bool {
    // SAFETY: an object keeps its type alive.
    unsafe { ffi::PyType_GetFlags(object.get_type_ptr()) & flags != 0 }
}

/// The name of the object's class, which for one written in C includes its module.
pub fn class_name<'a>(object: &'a Bound<'_, PyAny>) -> Cow<'a, str> {
    // SAFETY: the object keeps its class alive, and callers run no code that could rename it.
    unsafe { CStr::from_ptr((*object.get_type_ptr()).tp_name) }.to_string_lossy()
}

/// The addresses of a function's globals and builtins.
pub fn namespaces_of(function: &Bound<'_, PyFunction>) -> [usize; 2] {
    let py = function.py();
    [interned!(py, "__globals__"), interned!(py, "__builtins__")]
        .map(|name| function.getattr(name).map_or(0, |namespace| address(&namespace)))
}

/// About what the object itself takes, without its references to others.
pub fn shallow_bytes(object: &Bound<'_, PyAny>) -> usize {
    let raw = object.as_ptr();
    // SAFETY: the object keeps its type alive, and each field is read after a check of that type.
    unsafe {
        let contents = if object.is_instance_of::<PyString>() {
            ffi::PyUnicode_GET_LENGTH(raw) * ffi::PyUnicode_KIND(raw) as isize
        } else if object.is_instance_of::<PyBytes>() || object.is_instance_of::<PyByteArray>() {
            ffi::Py_SIZE(raw)
        } else {
            0
        };
        (((*object.get_type_ptr()).tp_basicsize + contents) as usize).next_multiple_of(16)
    }
}

/// Whether the collector can see into the object.
#[inline]
pub fn can_refer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::PyObject_IS_GC(object.as_ptr()) != 0 }
}

/// Calls `visit` once for each strong reference that the collector sees `object` hold.
/// `visit` must run no Python code.
pub fn each_referent<'py>(object: &Bound<'py, PyAny>, mut visit: impl FnMut(&Bound<'py, PyAny>)) {
    if can_refer(object) {
        // SAFETY: the object is alive and of a collected class, and so keeps its referents alive.
        unsafe { traverse(object.as_ptr(), |to| visit(&Borrowed::from_ptr(object.py(), to))) }
    }
}

/// As [`each_referent`], but it needs no GIL, since it touches no reference count.
///
/// # Safety
/// `object` must be alive, of a collected class, and must not change meanwhile.
pub(super) unsafe fn traverse<F: FnMut(*mut PyObject)>(object: *mut PyObject, mut visit: F) {
    unsafe extern "C" fn forward<F: FnMut(*mut PyObject)>(
        to: *mut PyObject,
        visit: *mut c_void,
    ) -> c_int {
        if !to.is_null() {
            // SAFETY: `tp_traverse` passes on the closure that it was given.
            unsafe { (*visit.cast::<F>())(to) };
        }
        0
    }
    // SAFETY: promised by the caller, and the closure outlives the call.
    unsafe {
        if let Some(traverse) = (*ffi::Py_TYPE(object)).tp_traverse {
            traverse(object, forward::<F>, (&raw mut visit).cast());
        }
    }
}

/// A strong reference from a weak one, unless the object is already being deallocated.
///
/// # Safety
/// The memory at `address` must still be an object's.
pub unsafe fn revive(py: Python<'_>, address: usize) -> Option<Bound<'_, PyAny>> {
    let object = address as *mut PyObject;
    // SAFETY: promised by the caller.
    unsafe { (ffi::Py_REFCNT(object) > 0).then(|| Bound::from_borrowed_ptr(py, object)) }
}

pub struct Field<'py> {
    pub name: &'py CStr,
    pub(super) place: *mut *mut PyObject,
    /// Declared with `__slots__`, not by C code.
    pub(super) is_slot: bool,
}

/// The fields of an object that hold other objects and have names.
pub fn fields<'a>(object: &'a Bound<'_, PyAny>) -> Vec<Field<'a>> {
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
    pub fn holds(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the place is a field of the object that `fields` borrowed.
        unsafe { *self.place == object.as_ptr() }
    }
}

/// Whether instances of its class take part in garbage collection. Quicker than [`can_refer`].
#[inline]
pub fn is_of_collected_class(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_HAVE_GC)
}

pub(super) fn is_of_heap_class(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_HEAPTYPE)
}

/// Whether its class is written in C.
pub fn is_of_native_class(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_IMMUTABLETYPE)
}

/// A list, tuple, dictionary or set, subclasses included, or a closure's cell.
pub fn is_builtin_container(object: &Bound<'_, PyAny>) -> bool {
    let flags = ffi::Py_TPFLAGS_LIST_SUBCLASS
        | ffi::Py_TPFLAGS_TUPLE_SUBCLASS
        | ffi::Py_TPFLAGS_DICT_SUBCLASS;
    // SAFETY: the object is alive.
    has_flag(object, flags)
        || unsafe { ffi::PyAnySet_Check(object.as_ptr()) | ffi::PyCell_Check(object.as_ptr()) != 0 }
}

/// Whether its class derives from `Sequence` or `Mapping`, or is registered as one.
pub fn is_sequence_or_mapping(object: &Bound<'_, PyAny>) -> bool {
    has_flag(object, ffi::Py_TPFLAGS_SEQUENCE | ffi::Py_TPFLAGS_MAPPING)
}

/// An object's `__dict__`, read without running a descriptor.
pub fn instance_dict<'py>(object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyDict>> {
    // SAFETY: the object is alive; the result is null, or points to null or to its dictionary.
    let dict = unsafe {
        Bound::from_borrowed_ptr_or_opt(
            object.py(),
            *_PyObject_GetDictPtr(object.as_ptr()).as_ref()?,
        )
    };
    dict?.cast_into().ok()
}

pub fn has_finalizer(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object keeps its class alive.
    let class = unsafe { &*object.get_type_ptr() };
    class.tp_finalize.is_some() || class.tp_del.is_some()
}

#[inline]
pub fn has_weak_references(object: &Bound<'_, PyAny>) -> bool {
    // SAFETY: the object keeps its class alive, which says where its weak references are listed.
    unsafe {
        let offset = (*object.get_type_ptr()).tp_weaklistoffset;
        offset != 0 && !(*object.as_ptr().byte_offset(offset).cast::<*mut PyObject>()).is_null()
    }
}

/// `gc.get_objects()` no longer lists it. A cycle through it would never be collected.
pub fn hide_from_collector(object: &Bound<'_, PyAny>) {
    if can_refer(object) {
        // SAFETY: it is alive and of a collected class, and the call allows for an untracked one.
        unsafe { ffi::PyObject_GC_UnTrack(object.as_ptr().cast()) }
    }
}

/// The first item of a list, a tuple or a dictionary at or after a position, with its own position.
/// A dictionary's items are its keys and its values.
pub fn nth_item<'py>(
    container: &Bound<'py, PyAny>,
    position: usize,
) -> Option<(usize, Bound<'py, PyAny>)> {
    if let Ok(list) = container.cast::<PyList>() {
        return (position < list.len()).then(|| Some((position, list.get_item(position).ok()?)))?;
    }
    if let Ok(tuple) = container.cast::<PyTuple>() {
        return Some((position, tuple.as_slice().get(position)?.clone()));
    }
    let (dict, half) = (container.cast::<PyDict>().ok()?, position % 2);
    let (mut next, mut key, mut value) = ((position / 2) as isize, null_mut(), null_mut());
    // SAFETY: the call checks the position, and the dictionary keeps its items alive.
    unsafe {
        let has_entry = ffi::PyDict_Next(dict.as_ptr(), &mut next, &mut key, &mut value) != 0;
        let item = has_entry.then(|| Bound::from_borrowed_ptr(dict.py(), [key, value][half]))?;
        Some((2 * (next as usize - 1) + half, item))
    }
}
