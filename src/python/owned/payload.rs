//! What a handle owns. Only [`Release`] can reach the function that frees it.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::budget::Charge;
use crate::scope::Release;

type Close = fn(&Bound<'_, PyAny>) -> PyResult<()>;

pub(super) struct Payload {
    /// What `.value` or `.address` gives.
    pub(super) object: Py<PyAny>,
    kind: Kind,
}

enum Kind {
    /// A tensor, module or optimizer.
    Value(Close),
    Pointer {
        free: Py<PyAny>,
        charge: Charge,
    },
}

impl Payload {
    pub(super) fn value(object: Py<PyAny>, close: Close) -> Self {
        Self { object, kind: Kind::Value(close) }
    }

    pub(super) fn pointer(address: Py<PyAny>, free: Py<PyAny>, charge: Charge) -> Self {
        Self { object: address, kind: Kind::Pointer { free, charge } }
    }

    /// `None` for a value, whose tensors have charges of their own.
    pub(super) fn charge(&self) -> Option<&Charge> {
        match &self.kind {
            Kind::Pointer { charge, .. } => Some(charge),
            Kind::Value(_) => None,
        }
    }

    pub(super) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        if let Kind::Pointer { free, .. } = &self.kind {
            visit.call(free)?;
        }
        visit.call(&self.object)
    }
}

impl Release for Payload {
    type Outcome = PyResult<()>;

    fn release(self) -> PyResult<()> {
        let release = |py: Python<'_>| match &self.kind {
            Kind::Value(close) => close(self.object.bind(py)),
            Kind::Pointer { free, .. } => free.call1(py, (&self.object,)).map(drop),
        };
        Python::try_attach(release).unwrap_or(Ok(()))
    }
}
