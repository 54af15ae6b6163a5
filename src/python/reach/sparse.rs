//! Finds a sparse tensor's indices and values, unless another thread may be replacing them.

use pyo3::prelude::*;

use crate::python::cpython::is_in_call;
use crate::sys::sparse::Parts;
use crate::sys::tensor::Native;

/// `holders` is the number of native handles that the caller knows to be leaving the tensor alone,
/// such as a graph's. Any other may be that of a running operator.
pub(crate) fn sparse_parts(py: Python<'_>, tensor: Native<'_>, holders: usize) -> Option<Parts> {
    let facts = tensor.facts();
    let is_steady = || match facts.python_object() {
        Some(object) => facts.other_users() <= holders && !is_in_call(py, object),
        None => facts.other_users() < holders,
    };
    // SAFETY: no call is using it, and none can start while this thread holds the GIL.
    (facts.storage == 0 && is_steady()).then(|| unsafe { Parts::of(tensor) })?
}
