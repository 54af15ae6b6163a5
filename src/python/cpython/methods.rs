//! Runs code before and after one method of a class that is written in C.

use std::ptr;
use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};

use super::gil::{after_call, from_hook};

/// It may unwind, because that is how Python ends a daemon thread.
type Method =
    unsafe extern "C-unwind" fn(*mut PyObject, *mut PyObject, *mut PyObject) -> *mut PyObject;

/// Where a hook keeps the method that it has replaced.
pub(crate) struct Original(OnceLock<Method>);

impl Original {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }
}

pub(crate) trait AroundMethod {
    const NAME: &str;
    /// What `after` needs. It is `Copy` so that unwinding has nothing to drop without the GIL.
    type Note: Copy;

    fn original() -> &'static Original;
    /// An error takes the place of the call.
    fn before(object: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<Self::Note>;
    /// The call's exception, if any, is set aside.
    fn after(object: &Bound<'_, PyAny>, note: Self::Note, has_failed: bool);
}

/// A second call does nothing.
pub(crate) fn hook_method<H: AroundMethod>(class: &Bound<'_, PyType>) -> PyResult<()> {
    let descriptor = class.getattr(H::NAME)?;
    // SAFETY: the GIL is held, the type and the flags say what the structures hold, and the hook
    // calls the function that it replaces.
    unsafe {
        let is_native = ffi::Py_TYPE(descriptor.as_ptr()) == &raw mut ffi::PyMethodDescr_Type;
        let method =
            is_native.then(|| (*descriptor.as_ptr().cast::<ffi::PyMethodDescrObject>()).d_method);
        let Some(method) =
            method.filter(|&it| (*it).ml_flags == ffi::METH_VARARGS | ffi::METH_KEYWORDS)
        else {
            return Err(PyImportError::new_err(format!(
                "{descriptor} is not the native method that was expected"
            )));
        };
        let place = (&raw mut (*method).ml_meth).cast::<Method>();
        H::original().0.get_or_init(|| place.replace(call::<H>));
    }
    Ok(())
}

unsafe extern "C-unwind" fn call<H: AroundMethod>(
    object: *mut PyObject,
    arguments: *mut PyObject,
    keywords: *mut PyObject,
) -> *mut PyObject {
    let Some(original) = H::original().0.get() else { return ptr::null_mut() };
    // SAFETY: Python calls this with the GIL held, in place of the original, with a tuple.
    unsafe {
        let note = from_hook(|py| {
            let arguments = Borrowed::from_ptr(py, arguments).cast_unchecked();
            H::before(&Borrowed::from_ptr(py, object), &arguments)
                .map_err(|error| error.restore(py))
        });
        // Without a note the interpreter is shutting down, and the call goes ahead unobserved.
        let Ok(note) = note.transpose() else { return ptr::null_mut() };
        let result = original(object, arguments, keywords);
        if let Some(note) = note {
            after_call(|py| H::after(&Borrowed::from_ptr(py, object), note, result.is_null()));
        }
        result
    }
}
