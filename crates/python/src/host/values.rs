//! The enums and structures that the extension hands to the package. `_native.pyi` mirrors them.

#![expect(clippy::disallowed_types, reason = "PyO3 makes an enum's members at import")]

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use torcharena_core::leaks::Line;
use torcharena_core::profile::{Place, Source};

use crate::cpython::dictionary;

static LINE_CLASS: OnceLock<Py<PyAny>> = OnceLock::new();

pub(super) fn import_classes(py: Python<'_>) -> PyResult<()> {
    let class = py.import("torcharena._lines")?.getattr("Line")?;
    LINE_CLASS.get_or_init(|| class.unbind());
    Ok(())
}

/// A copy of a [`Line`] that any thread may hold. Python gets it as a `torcharena._lines.Line`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceLine {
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

impl From<&Place> for SourceLine {
    fn from(place: &Place) -> Self {
        let (file, function) = (place.file.to_string(), place.function.to_string());
        Self { file, number: place.number, function }
    }
}

impl<'py> IntoPyObject<'py> for SourceLine {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let class = LINE_CLASS.get();
        // The named tuple's own constructor is Python code, which `torch.compile` might intercept.
        py.get_type::<PyTuple>()
            .call_method1("__new__", (class, (self.file, self.number, self.function)))
    }
}

/// A block's line, its library's line, its module and its role.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, IntoPyObject)]
pub struct SourceFacts(
    pub Option<SourceLine>,
    pub Option<SourceLine>,
    pub Option<String>,
    pub &'static str,
);

impl From<&Source> for SourceFacts {
    fn from(Source { place, library_place, module, role }: &Source) -> Self {
        let module = module.as_ref().and_then(|module| module.get()).map(Into::into);
        let line = |place: &Option<Place>| place.as_ref().map(Into::into);
        Self(line(place), line(library_place), module, role.name())
    }
}

/// The number of a block's source, its bytes, its birth, its death and its traits.
pub type LifeFacts = (usize, usize, u64, Option<u64>, [bool; 7]);

dictionary! {
    /// The lives of one device's large blocks.
    pub struct Trace {
        pub device: String,
        pub sources: Vec<SourceFacts>,
        pub lives: Vec<LifeFacts>,
        /// The last life is a request that was refused.
        pub ends_in_refusal: bool,
        /// There is an optimizer, and a module with weights is in training mode.
        pub expects_backward: bool,
    }
}

/// What released a tensor.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Cause {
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
pub enum HandleEnd {
    Closed,
    Transferred,
    Claimed,
}

/// What became of the payload of a handle that was never closed.
#[pyclass(frozen, eq, hash, rename_all = "SCREAMING_SNAKE_CASE", module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Hash)]
pub enum Fate {
    Disowned,
    Freed,
    Queued,
}

/// What the error about a released tensor says.
#[pyclass(frozen, get_all, module = "torcharena._native")]
pub struct ReleaseRecord {
    pub dtype: String,
    pub shape: Option<Vec<i64>>,
    pub born: Option<SourceLine>,
    pub released: SourceLine,
    pub cause: Cause,
    /// The local that held it.
    pub variable: Option<String>,
}
