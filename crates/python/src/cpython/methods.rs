//! Runs code around one function or method that is written in C.

use std::ptr;
use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::gil::from_hook;

/// A method takes `self` and at most three more words, which are passed on whatever they are.
/// It may unwind, because that is how Python ends a daemon thread.
type Method = unsafe extern "C-unwind" fn(*mut PyObject, usize, usize, usize) -> *mut PyObject;

/// Where a hook keeps the method that it has replaced, and whether that is a module's function,
/// whose object is the first in its tuple of arguments.
pub type Original = OnceLock<(Method, bool)>;

pub trait MethodHook {
    const NAME: &str;

    fn original() -> &'static Original;
    fn called() {}
    /// A call has succeeded. A module's function gives its first argument for the object.
    fn returned(_object: &Bound<'_, PyAny>) {}
}

/// It does nothing if the class or module has no such method, or on a second call.
pub fn hook_method<H: MethodHook>(owner: &Bound<'_, PyAny>) -> PyResult<()> {
    let Some(found) = owner.getattr_opt(H::NAME)? else { return Ok(()) };
    // SAFETY: the GIL is held, the type says what the structure holds, and the hook calls the
    // function that it replaces.
    unsafe {
        let method = if ffi::Py_TYPE(found.as_ptr()) == &raw mut ffi::PyMethodDescr_Type {
            (*found.as_ptr().cast::<ffi::PyMethodDescrObject>()).d_method
        } else if ffi::PyCFunction_CheckExact(found.as_ptr()) != 0 {
            (*found.as_ptr().cast::<ffi::PyCFunctionObject>()).m_ml
        } else {
            let text = format!("{found} is not the native method that was expected");
            return Err(PyImportError::new_err(text));
        };
        let place = (&raw mut (*method).ml_meth).cast::<Method>();
        let has_tuple = (*method).ml_flags & ffi::METH_VARARGS != 0;
        let is_function = has_tuple && owner.is_instance_of::<PyModule>();
        H::original().get_or_init(|| (place.replace(call::<H>), is_function));
    }
    Ok(())
}

unsafe extern "C-unwind" fn call<H: MethodHook>(
    object: *mut PyObject,
    a: usize,
    b: usize,
    c: usize,
) -> *mut PyObject {
    let Some(&(original, is_function)) = H::original().get() else { return ptr::null_mut() };
    H::called();
    // SAFETY: Python calls this with the GIL held, in place of the original.
    unsafe {
        let result = original(object, a, b, c);
        let has_first = is_function && ffi::PyTuple_GET_SIZE(a as *mut PyObject) > 0;
        let object = if has_first { ffi::PyTuple_GET_ITEM(a as *mut PyObject, 0) } else { object };
        if !result.is_null() {
            from_hook(|py| H::returned(&Borrowed::from_ptr(py, object)));
        }
        result
    }
}
