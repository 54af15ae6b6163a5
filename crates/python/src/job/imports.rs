//! Measures the memory that importing libraries takes, beside that of their files.
//!
//! The wrapper is native, so that tracebacks and warnings see no frame of ours.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use torcharena_core::os::gauges;
use torcharena_core::os::thread_exit::ParkOnExit;

use super::levels;
use crate::cpython::Origin;

/// The function through which every import passes, and `sys.modules`.
static ORIGINAL: OnceLock<(Py<PyAny>, Py<PyDict>)> = OnceLock::new();

pub fn install(py: Python<'_>) -> PyResult<()> {
    let importlib = py.import("_frozen_importlib")?;
    let modules = py.import("sys")?.getattr("modules")?.cast_into()?.unbind();
    _ = ORIGINAL.set((importlib.getattr("_find_and_load")?.unbind(), modules));
    importlib.setattr("_find_and_load", wrap_pyfunction!(_find_and_load, py)?)
}

#[pyfunction]
fn _find_and_load<'py>(
    name: &Bound<'py, PyAny>,
    import_: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, _parking, (original, modules)) = (name.py(), ParkOnExit::new(), ORIGINAL.wait());
    let is_new = || !modules.bind(py).contains(name).unwrap_or(true);
    let before = gauges::own().filter(|_| is_new()).map(|it| it.imports.load(Relaxed));
    let before = before.map(|imports| (imports, levels::plain_bytes()));
    let module = original.bind(py).call1((name, import_))?;
    if let Some(((imports, bytes), gauges)) = before.zip(gauges::own())
        && is_library(&module)
    {
        // This replaces what the imports inside it have added.
        gauges.imports.store(imports.saturating_add_signed(levels::plain_bytes() - bytes), Relaxed);
    }
    Ok(module)
}

/// The user's own module may do the program's work as it is imported.
fn is_library(module: &Bound<'_, PyAny>) -> bool {
    let file = || module.cast::<PyModule>().ok()?.dict().get_item("__file__").ok()?;
    let file = file().and_then(|it| it.cast_into_exact::<PyString>().ok());
    file.is_none_or(|file| Origin::of(&file.to_string_lossy()) != Origin::User)
}
