//! The enums and structures that the extension hands to the package. `_native.pyi` mirrors them.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::leaks::Line;

pub(super) fn add_classes(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Cause>()?;
    module.add_class::<Fate>()?;
    module.add_class::<HandleEnd>()?;
    module.add_class::<ReleaseRecord>()
}

/// A copy of a [`Line`] that any thread may hold. Python gets it as a `torcharena._lines.Line`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct SourceLine {
    file: String,
    number: u32,
    function: String,
}

impl From<&Line> for SourceLine {
    fn from(line: &Line) -> Self {
        Self {
            file: line.file.to_string(),
            number: line.number,
            function: line.function.to_string(),
        }
    }
}

impl<'py> IntoPyObject<'py> for SourceLine {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let class = CLASS.import(py, "torcharena._lines", "Line")?;
        // The named tuple's own constructor is Python code, which `torch.compile` might intercept.
        py.get_type::<PyTuple>()
            .call_method1("__new__", (class, (self.file, self.number, self.function)))
    }
}

/// What released a tensor.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Cause {
    /// The end of a block, of which it was a local.
    Locals,
    /// The end of a block with `release="all"`.
    All,
    /// The end of a block that had adopted it.
    Adopt,
    /// `release()`.
    Release,
    /// The closing of a handle that owned it.
    Close,
}

/// Why a handle owns nothing any more.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum HandleEnd {
    Closed,
    Transferred,
    Claimed,
}

/// What became of the payload of a handle that was never closed.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub(crate) enum Fate {
    Disowned,
    Freed,
    Queued,
    Leaked,
}

/// What the error about a released tensor says.
#[pyclass(frozen, get_all, module = "torcharena._native")]
pub(crate) struct ReleaseRecord {
    pub(crate) dtype: String,
    pub(crate) shape: Option<Vec<i64>>,
    pub(crate) born: Option<SourceLine>,
    pub(crate) released: SourceLine,
    pub(crate) cause: Cause,
    /// The local that held it.
    pub(crate) variable: Option<String>,
}
