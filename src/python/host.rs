//! What the Python package lends the extension: classes to recognise, errors, and presentation.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use super::gil::is_a;
use crate::leaks::Line;
use crate::sys::tensor::Native;

pyo3::import_exception!(torcharena._errors, ArenaError);
pyo3::import_exception!(torcharena._errors, OwnershipError);
pyo3::import_exception!(torcharena._errors, WrongThreadError);
pyo3::import_exception!(torch, OutOfMemoryError);

/// The fields of `torcharena._host`.
#[derive(FromPyObject)]
pub(super) struct Host {
    pub(super) enabled: bool,
    pub(super) tensor: Py<PyType>,
    pub(super) released_tensor: Py<PyType>,
    pub(super) module: Py<PyType>,
    pub(super) optimizer: Py<PyType>,
    /// Every class whose instances hold training state.
    pub(super) stateful: Vec<Py<PyType>>,
    pub(super) deque: Py<PyType>,
    /// Searched like containers, though they are neither sequences nor mappings.
    pub(super) other_containers: Vec<Py<PyType>>,
    pub(super) internal_paths: Vec<String>,
    pub(super) library_paths: Vec<String>,
    pub(super) presenter: Py<PyAny>,
}

static HOST: PyOnceLock<Host> = PyOnceLock::new();

pub(super) fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    HOST.set(py, host).map_err(|_| PyImportError::new_err("torcharena can be loaded only once"))
}

#[inline]
pub(super) fn host(py: Python<'_>) -> &'static Host {
    HOST.get(py).expect("importing torcharena connects the extension")
}

pub(super) fn presenter(py: Python<'_>) -> &Bound<'_, PyAny> {
    host(py).presenter.bind(py)
}

/// The native side of a `torch.Tensor`, and `None` for any other object.
#[inline]
pub(super) fn native<'a>(object: &'a Bound<'_, PyAny>) -> Option<Native<'a>> {
    // SAFETY: the type was checked, and the borrow keeps the object alive.
    is_a(object, &host(object.py()).tensor)
        .then(|| unsafe { crate::sys::python::native_of(object.as_ptr()) })
}

/// The Python object of a native tensor, if it has one already.
pub(super) fn existing_object<'py>(py: Python<'py>, tensor: Native) -> Option<Bound<'py, PyAny>> {
    let object = tensor.facts().python_object;
    // SAFETY: a tensor's slot is cleared before its object is freed.
    (object != 0).then(|| unsafe { super::gil::revive(py, object) })?
}

pub(super) type LineTuple = (&'static str, u32, &'static str);

pub(super) fn line_tuple(line: &Line) -> LineTuple {
    (line.file, line.number, line.function)
}

/// The error that a presenter's function returned, or the one that it raised.
pub(super) fn presented(error: PyResult<Bound<'_, PyAny>>) -> PyErr {
    error.map_or_else(|failure| failure, PyErr::from_value)
}
