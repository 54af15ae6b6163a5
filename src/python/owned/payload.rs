//! What a Python handle owns, and what releasing it does.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use crate::budget::Charge;
use crate::python::cpython;
use crate::python::cpython::gil::{address, is_a};
use crate::python::host::{self, host};
use crate::python::owned::handle;
use crate::python::reach::search::{Reach, search};
use crate::python::reach::training;
use crate::python::release::failures::Failures;
use crate::python::release::in_use::Patience;
use crate::python::release::tombstone::{self, Cause};
use crate::scope::Release;

/// Closing less than this is not worth a walk through the heaps.
const WORTH_TRIMMING: usize = 1 << 20;

pub(crate) enum Held {
    /// A tensor, module or optimizer.
    Value(Py<PyAny>),
    Pointer {
        address: Py<PyAny>,
        free: Py<PyAny>,
        charge: Charge,
    },
}

impl Held {
    /// What `.value` or `.address` gives.
    pub(crate) fn object(&self) -> &Py<PyAny> {
        match self {
            Self::Value(object) | Self::Pointer { address: object, .. } => object,
        }
    }
}

impl Release for Held {
    type Outcome = PyResult<()>;

    fn release(self) -> PyResult<()> {
        let release = |py: Python<'_>| match &self {
            Self::Value(object) => close_value(object.bind(py)),
            Self::Pointer { address, free, .. } => free.call1(py, (address,)).map(drop),
        };
        Python::try_attach(release).unwrap_or(Ok(()))
    }
}

fn close_value(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = object.py();
    let cause = Cause { by: "close", line: cpython::user_line(py, None), variable: "" };
    let mut found = search(object, Reach::Strict);
    let grad = host::native(object).and_then(|tensor| tensor.facts().grad);
    found.tensors.extend(grad.and_then(|grad| host::existing_object(py, grad)));

    let shared = handle::claims(py);
    found.tensors.retain(|tensor| !shared.contains(&address(tensor)));
    let is_trained = |tensor| host::native(tensor).is_some_and(|it| it.facts().requires_grad);
    if is_a(object, &host(py).module) || is_trained(object) {
        let state = training::optimizer_state(py, &found.tensors)?;
        found.tensors.extend(state.into_iter().filter(|it| !shared.contains(&address(it))));
    }

    let mut failures = Failures::default();
    handle::close_all(&found.handles, &mut failures);
    let bytes = storage_bytes(&found.tensors);
    failures.add(tombstone::force(py, &found.tensors, cause, Patience::Deliberate));
    if bytes >= WORTH_TRIMMING {
        tombstone::trim(py);
    }
    failures.into_result(py, None)
}

fn storage_bytes(tensors: &[Bound<'_, PyAny>]) -> usize {
    let mut seen = FxHashSet::default();
    let facts = tensors.iter().filter_map(host::native).map(|tensor| tensor.facts());
    facts.filter(|facts| seen.insert(facts.storage)).map(|facts| facts.storage_bytes).sum()
}
