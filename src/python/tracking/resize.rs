//! Leaves a tensor as it was when a limit refuses to let it grow.
//!
//! Torch sets the new shape first and allocates second. After a refusal the tensor would reach past
//! its storage, and its next use would corrupt memory.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::python::cpython::{AroundMethod, Original, hook_method};
use crate::python::host::{self, host};
use crate::sys::tensor::{Geometry, Native};

const METHODS: [&str; 2] = ["resize_", "resize_as_"];

pub(super) fn undo_on_failure(py: Python<'_>) -> PyResult<()> {
    let class = host(py).tensor_base.bind(py);
    hook_method::<Resize<0>>(class)?;
    hook_method::<Resize<1>>(class)
}

struct Resize<const METHOD: usize>;

impl<const METHOD: usize> AroundMethod for Resize<METHOD> {
    const NAME: &str = METHODS[METHOD];
    /// With the ids of the tensor and its storage, which the geometry is good for.
    type Note = Option<(Geometry, [usize; 2])>;

    fn original() -> &'static Original {
        static ORIGINALS: [Original; METHODS.len()] = [const { Original::new() }; METHODS.len()];
        &ORIGINALS[METHOD]
    }

    fn before(object: &Bound<'_, PyAny>, _arguments: &Bound<'_, PyTuple>) -> PyResult<Self::Note> {
        let note = |tensor: Native| Some((Geometry::of(tensor)?, ids(tensor)));
        Ok(host::native(object).and_then(note))
    }

    fn after(object: &Bound<'_, PyAny>, note: Self::Note, has_failed: bool) {
        let Some((geometry, before)) = note else { return };
        let tensor = host::native(object).filter(|&tensor| has_failed && ids(tensor) == before);
        // SAFETY: a note is used once, and the ids show that it is the same tensor.
        unsafe { geometry.consume(tensor) };
    }
}

fn ids(tensor: Native) -> [usize; 2] {
    let facts = tensor.facts();
    [facts.id, facts.storage]
}
