//! What the Python package lends the extension: classes to recognise, errors, and presentation.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use crate::leaks::Line;
use crate::python::cpython::gil::is_a;
use crate::sys::tensor::Native;

pyo3::import_exception!(torcharena._errors, ArenaError);
pyo3::import_exception!(torcharena._errors, OwnershipError);
pyo3::import_exception!(torcharena._errors, WrongThreadError);
pyo3::import_exception!(torch, OutOfMemoryError);

/// The fields of `torcharena._host`.
#[derive(FromPyObject)]
pub(crate) struct Host {
    pub(crate) enabled: bool,
    pub(crate) tensor: Py<PyType>,
    pub(crate) released_tensor: Py<PyType>,
    pub(crate) module: Py<PyType>,
    pub(crate) optimizer: Py<PyType>,
    /// Every class whose instances hold training state.
    pub(crate) stateful: Vec<Py<PyType>>,
    pub(crate) deque: Py<PyType>,
    /// Searched like containers, though they are neither sequences nor mappings.
    pub(crate) other_containers: Vec<Py<PyType>>,
    pub(crate) internal_paths: Vec<String>,
    pub(crate) library_paths: Vec<String>,
    pub(crate) presenter: Py<PyAny>,
}

static HOST: PyOnceLock<Host> = PyOnceLock::new();

pub(crate) fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    HOST.set(py, host).map_err(|_| PyImportError::new_err("torcharena can be loaded only once"))
}

#[inline]
pub(crate) fn host(py: Python<'_>) -> &'static Host {
    HOST.get(py).expect("importing torcharena connects the extension")
}

pub(crate) fn presenter(py: Python<'_>) -> &Bound<'_, PyAny> {
    host(py).presenter.bind(py)
}

/// The native side of a `torch.Tensor`, and `None` for any other object.
#[inline]
pub(crate) fn native<'a>(object: &'a Bound<'_, PyAny>) -> Option<Native<'a>> {
    // SAFETY: the type was checked, and the borrow keeps the object alive.
    is_a(object, &host(object.py()).tensor)
        .then(|| unsafe { crate::sys::object::native_of(object.as_ptr()) })
}

/// The Python object of a native tensor, if it has one already.
pub(crate) fn existing_object<'py>(py: Python<'py>, tensor: Native) -> Option<Bound<'py, PyAny>> {
    let object = tensor.facts().python_object;
    // SAFETY: a tensor's slot is cleared before its object is freed.
    (object != 0).then(|| unsafe { crate::python::cpython::gil::revive(py, object) })?
}

pub(crate) type LineTuple = (&'static str, u32, &'static str);

pub(crate) fn line_tuple(line: &Line) -> LineTuple {
    (line.file, line.number, line.function)
}

/// The error that a presenter's function returned, or the one that it raised.
pub(crate) fn presented(error: PyResult<Bound<'_, PyAny>>) -> PyErr {
    error.map_or_else(|failure| failure, PyErr::from_value)
}
