//! Changes a live object's class, and moves all that it had to a new object of the old class.

use std::ptr;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use super::object::{Field, fields};

unsafe extern "C" {
    fn ta_move_weak_references(from: *mut PyObject, to: *mut PyObject);
}

/// What an object had before its class was changed.
pub struct Contents {
    class: Py<PyType>,
    attributes: Py<PyAny>,
    /// The values of its `__slots__`, by offset.
    slots: Vec<(isize, Py<PyAny>)>,
}

impl Contents {
    /// Empties `object` and makes it an instance of `to`. Gives `None`, and changes nothing, if its
    /// class adds fields written in C.
    ///
    /// # Safety
    /// Both classes must derive from one Python class, to which `to` adds no field.
    pub unsafe fn take(
        object: &Bound<'_, PyAny>,
        to: &Bound<'_, PyType>,
    ) -> PyResult<Option<Self>> {
        let (py, class) = (object.py(), object.get_type());
        // SAFETY: the classes are alive.
        let extra =
            unsafe { (*class.as_type_ptr()).tp_basicsize - (*to.as_type_ptr()).tp_basicsize };
        let mut places = if extra == 0 { Vec::new() } else { fields(object) };
        places.retain(|field| field.is_slot);
        if extra as usize != places.len() * size_of::<usize>() {
            return Ok(None);
        }
        // SAFETY: the GIL is held. Once its attributes and slots are out, the object has the layout
        // of `to`, to which it holds a reference in place of the one to its own class.
        unsafe {
            let attributes = ffi::PyObject_GenericGetDict(object.as_ptr(), ptr::null_mut());
            let attributes = Bound::from_owned_ptr_or_err(py, attributes)?.unbind();
            set_attributes(object, &PyDict::new(py))?;
            let take = |field: &Field| {
                let value = Bound::from_owned_ptr_or_opt(py, field.place.replace(ptr::null_mut()))?;
                Some((field.place.byte_offset_from(object.as_ptr()), value.unbind()))
            };
            let slots = places.iter().filter_map(take).collect();
            (*object.as_ptr()).ob_type = to.clone().into_ptr().cast();
            ffi::Py_DECREF(class.as_ptr());
            Ok(Some(Self { class: class.unbind(), attributes, slots }))
        }
    }

    /// Makes an object of the old class with these contents and the weak references to `original`.
    /// It runs no Python code while the collector is paused.
    ///
    /// # Safety
    /// `original` must be the object that was emptied, and its class must take weak references.
    /// `initialise` must set the new object's native fields, even if it fails.
    #[inline]
    pub unsafe fn into_successor<'py>(
        self,
        original: &Bound<'py, PyAny>,
        initialise: impl FnOnce(&Bound<'py, PyAny>) -> PyResult<()>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = original.py();
        // SAFETY: the successor is of the class that the slots came from, and is new.
        unsafe {
            let successor = ffi::PyType_GenericAlloc(self.class.as_ptr().cast(), 0);
            let successor = Bound::from_owned_ptr_or_err(py, successor)?;
            initialise(&successor)?;
            ta_move_weak_references(original.as_ptr(), successor.as_ptr());
            for (offset, value) in self.slots {
                *successor.as_ptr().byte_offset(offset).cast::<*mut PyObject>() = value.into_ptr();
            }
            set_attributes(&successor, self.attributes.bind(py))?;
            Ok(successor)
        }
    }
}

fn set_attributes(object: &Bound<'_, PyAny>, dict: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: both are alive.
    match unsafe { ffi::PyObject_GenericSetDict(object.as_ptr(), dict.as_ptr(), ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(object.py())),
    }
}
