//! The one `Host` of the process.

#![expect(clippy::disallowed_macros, reason = "it is extracted once, at import")]

use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::callbacks::Callbacks;
use super::{errors, values};
use crate::cpython::{self, CodeFolders, is_a};

/// What `_api/host.py` lends. An attribute that is missing fails the import.
#[derive(FromPyObject)]
pub struct Host {
    pub enabled: bool,
    pub tensor: Py<PyType>,
    /// The native base class of `tensor`.
    pub tensor_base: Py<PyType>,
    /// The native base class of storages.
    pub storage: Py<PyType>,
    /// The code of the one function through which torch's Python side calls autograd's engine.
    pub engine_caller: Py<PyAny>,
    pub released_tensor: Py<PyType>,
    pub parameter: Py<PyType>,
    pub module: Py<PyType>,
    pub optimizer: Py<PyType>,
    /// Every class whose instances hold training state.
    pub stateful: Vec<Py<PyType>>,
    /// A TorchScript module, or the packed weights of a quantized one.
    pub script_object: Py<PyType>,
    pub handle: Py<PyType>,
    pub deque: Py<PyType>,
    /// Searched like containers, though they are neither sequences nor mappings.
    pub other_containers: Vec<Py<PyType>>,
    /// What makes a context manager that swallows no exception.
    never_suppressing: Vec<Py<PyAny>>,
    internal_paths: Vec<String>,
    library_paths: Vec<String>,
    callbacks: Callbacks,
}

static HOST: OnceLock<Host> = OnceLock::new();

pub fn connect(py: Python<'_>, host: Host) -> PyResult<()> {
    let (internal, library) = (host.internal_paths.clone(), host.library_paths.clone());
    cpython::know_callees(py, &host.never_suppressing)?;
    HOST.set(host).map_err(|_| PyImportError::new_err("torcharena can be loaded only once"))?;
    // Now rather than at their first use, for the reason in `cpython::first_use`.
    errors::import_classes(py);
    values::import_classes(py)?;
    cpython::fill_lazy_cells(py)?;
    cpython::prepare(py, CodeFolders { internal, library })
}

#[inline]
pub fn host(_py: Python<'_>) -> &'static Host {
    HOST.get().expect("importing torcharena connects the extension")
}

pub fn callbacks(py: Python<'_>) -> &'static Callbacks {
    &host(py).callbacks
}

/// A list, tuple, dictionary, set or deque, or a closure's cell.
pub fn is_container(object: &Bound<'_, PyAny>) -> bool {
    cpython::is_builtin_container(object) || is_a(object, &host(object.py()).deque)
}
