//! How the package tells of CUDA graphs.

use pyo3::prelude::*;

use crate::python::release::{self, Capture};

#[pymethods]
impl Capture {
    #[new]
    fn new(py: Python<'_>) -> Self {
        Self::begin(py)
    }

    fn end(&self, py: Python<'_>) {
        self.end_capture(py);
    }

    #[staticmethod]
    fn any_is_open() -> bool {
        release::is_capturing()
    }
}
