//! Warns where a tensor is used that a real run would have released.

use std::ffi::{CStr, CString, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use torcharena_torch::observer::{notify_if_marked, observe};

use crate::cpython;
use crate::host::{self, arena_error, callbacks};

static MAY_HAVE_MARKS: AtomicBool = AtomicBool::new(false);

#[pyfunction]
pub fn warn_on_use(tensor: &Bound<'_, PyAny>, text: &str) -> PyResult<()> {
    let Some(tensor) = host::native(tensor) else { return Ok(()) };
    let text = CString::new(text.replace('\0', ""))?;
    MAY_HAVE_MARKS.store(true, Relaxed);
    observe(tensor, warn, &text).map_err(arena_error)
}

#[inline]
pub(super) fn may_have_marks() -> bool {
    MAY_HAVE_MARKS.load(Relaxed)
}

/// For methods and properties, since those such as `.shape` run no operator.
pub(super) fn warn_if_marked(tensor: &Bound<'_, PyAny>) {
    if let Some(tensor) = host::native(tensor).filter(|_| may_have_marks()) {
        MAY_HAVE_MARKS.store(notify_if_marked(tensor), Relaxed);
    }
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
    cpython::from_hook(warn);
}
