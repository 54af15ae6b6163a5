//! What `atexit` holds.

use std::ffi::{c_int, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use super::object::address;

unsafe extern "C" {
    fn ta_at_exit_part(count: isize, index: isize, part: c_int) -> *mut PyObject;
    fn ta_at_exit_list() -> *mut c_void;
}

/// Named as the attributes of `functools.partial` are.
const PARTS: [&str; 3] = ["func", "args", "keywords"];

/// The parts of each callback, with their names. `heap` has the objects that no variable leads to.
pub fn exit_callbacks<'py>(
    py: Python<'py>,
    heap: &[Bound<'py, PyAny>],
) -> PyResult<Vec<(&'static str, Bound<'py, PyAny>)>> {
    let count: isize = py.import("atexit")?.call_method0("_ncallbacks")?.extract()?;
    let mut found = Vec::new();
    for index in 0..count {
        for (part, name) in (0..).zip(PARTS) {
            // SAFETY: the GIL is held, the index is below the count, and `atexit` owns the part.
            let object =
                unsafe { Bound::from_borrowed_ptr_or_opt(py, ta_at_exit_part(count, index, part)) };
            found.extend(object.map(|object| (name, object)));
        }
    }
    // SAFETY: the GIL is held.
    let list = unsafe { ta_at_exit_list() } as usize;
    let list = heap.iter().find(|it| address(it) == list).and_then(|it| it.cast::<PyList>().ok());
    for callback in list.into_iter().flatten().filter_map(|it| it.cast_into::<PyTuple>().ok()) {
        found.extend(PARTS.into_iter().zip(callback));
    }
    Ok(found)
}
