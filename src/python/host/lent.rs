//! The one `Host` of the process.

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

use super::callbacks::Callbacks;
use crate::python::cpython::{self, CodeFolders, is_a};

/// Mirrors `_Host` in `_native.pyi`.
#[derive(FromPyObject)]
pub(crate) struct Host {
    pub(crate) enabled: bool,
    pub(crate) tensor: Py<PyType>,
    /// The native base class of `tensor`.
    pub(crate) tensor_base: Py<PyType>,
    /// Autograd's engine, and the code of the one function through which torch calls it.
    pub(crate) engine: Py<PyType>,
    pub(crate) engine_caller: Py<PyAny>,
    pub(crate) released_tensor: Py<PyType>,
    pub(crate) module: Py<PyType>,
    pub(crate) optimizer: Py<PyType>,
    /// Every class whose instances hold training state.
    pub(crate) stateful: Vec<Py<PyType>>,
    /// A TorchScript module, or the packed weights of a quantized one.
    pub(crate) script_object: Py<PyType>,
    pub(crate) handle: Py<PyType>,
    pub(crate) deque: Py<PyType>,
    /// Searched like containers, though they are neither sequences nor mappings.
    pub(crate) other_containers: Vec<Py<PyType>>,
    internal_paths: Vec<String>,
    library_paths: Vec<String>,
    callbacks: Callbacks,
}

static HOST: PyOnceLock<Host> = PyOnceLock::new();

pub(crate) fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    let (internal, library) = (host.internal_paths.clone(), host.library_paths.clone());
    HOST.set(py, host).map_err(|_| PyImportError::new_err("torcharena can be loaded only once"))?;
    cpython::prepare(py, CodeFolders { internal, library })
}

#[inline]
pub(crate) fn host(py: Python<'_>) -> &'static Host {
    HOST.get(py).expect("importing torcharena connects the extension")
}

pub(crate) fn callbacks(py: Python<'_>) -> &'static Callbacks {
    &host(py).callbacks
}

/// A list, tuple, dictionary, set or deque, or a closure's cell.
pub(crate) fn is_container(object: &Bound<'_, PyAny>) -> bool {
    cpython::is_builtin_container(object) || is_a(object, &host(object.py()).deque)
}
