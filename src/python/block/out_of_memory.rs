//! Makes room for a retry after a block has run out of memory.

use pyo3::exceptions::{PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyFrame, PyTraceback};

use crate::python::cpython::finished_frame;
use crate::python::host::OutOfMemoryError;

pub(super) fn is_out_of_memory(error: &Bound<'_, PyAny>) -> bool {
    // The stock CPU allocator raises a plain `RuntimeError`, and TorchScript turns any error into one.
    let says_so = |text: &str| {
        ["can't allocate memory", " out of memory."].iter().any(|it| text.contains(it))
    };
    let is_by_its_text = || {
        error.is_exact_instance_of::<PyRuntimeError>()
            && error.str().is_ok_and(|text| says_so(&text.to_string_lossy()))
    };
    error.is_instance_of::<OutOfMemoryError>()
        || error.is_instance_of::<PyMemoryError>()
        || is_by_its_text()
}

/// The traceback would otherwise hold every activation through a retry inside `except`.
pub(super) fn clear_finished_frames(error: &Bound<'_, PyAny>) {
    let as_traceback =
        |object: PyResult<_>| Bound::<PyAny>::cast_into::<PyTraceback>(object.ok()?).ok();
    let first = as_traceback(error.getattr("__traceback__"));
    for entry in std::iter::successors(first, |entry| as_traceback(entry.getattr("tb_next"))) {
        let frame = entry.getattr("tb_frame").ok().and_then(|it| it.cast_into::<PyFrame>().ok());
        if let Some(frame) = frame.filter(|frame| finished_frame(frame).is_some()) {
            drop(frame.call_method0("clear"));
        }
    }
}
