//! Warns where a tensor is used that a real run would have released.

use std::ffi::{CStr, CString, c_char};
use std::panic::catch_unwind;

use pyo3::prelude::*;

use crate::python::cpython;
use crate::python::host::{self, ArenaError, callbacks};
use crate::sys::observer::observe;

pub(crate) fn warn_on_use(tensor: &Bound<'_, PyAny>, text: &str) -> PyResult<()> {
    let Some(tensor) = host::native(tensor) else { return Ok(()) };
    let text = CString::new(text.replace('\0', ""))?;
    observe(tensor, warn, &text).map_err(|thrown| ArenaError::new_err(thrown.0))
}

unsafe extern "C" fn warn(text: *const c_char) {
    // SAFETY: the shim passes the text that it was given.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    let warn = |py: Python<'_>| {
        let line = cpython::user_line(py, None);
        // An observer cannot stop its operator, even if a filter makes the warning an error.
        if let Err(error) = callbacks(py).warn_once(py, &text, (&line).into()) {
            error.write_unraisable(py, None);
        }
    };
    drop(catch_unwind(|| Python::try_attach(warn)));
}
