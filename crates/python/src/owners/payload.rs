//! What a handle owns. Only [`Release`] can reach the function that frees it.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use torcharena_core::budget::Charge;
use torcharena_core::scope::Release;

use super::registry::{self, Title};
use crate::cpython::address;

/// It is also told whether the value was shared.
type Close = fn(&Bound<'_, PyAny>, bool) -> PyResult<()>;

pub struct Payload(Kind);

enum Kind {
    /// A tensor, module or optimizer.
    Value {
        title: Title,
        close: Close,
    },
    Pointer {
        address: Py<PyAny>,
        free: Py<PyAny>,
        charge: Charge,
    },
}

impl Payload {
    pub(super) fn value(title: Title, close: Close) -> Self {
        Self(Kind::Value { title, close })
    }

    pub(super) fn pointer(address: Py<PyAny>, free: Py<PyAny>, charge: Charge) -> Self {
        Self(Kind::Pointer { address, free, charge })
    }

    /// What `.value`, `.address` or a borrow gives.
    pub(super) fn object(&self) -> &Py<PyAny> {
        match &self.0 {
            Kind::Value { title, .. } => title.object(),
            Kind::Pointer { address, .. } => address,
        }
    }

    /// `None` for a value, whose tensors have charges of their own.
    pub(super) fn charge(&self) -> Option<&Charge> {
        match &self.0 {
            Kind::Pointer { charge, .. } => Some(charge),
            Kind::Value { .. } => None,
        }
    }

    pub(super) fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        if let Kind::Pointer { free, .. } = &self.0 {
            visit.call(free)?;
        }
        visit.call(self.object())
    }
}

impl Release for Payload {
    type Outcome = PyResult<()>;

    fn release(self) -> PyResult<()> {
        let release = |py: Python<'_>| match self.0 {
            Kind::Value { title, close } => {
                // Closing spares whatever is owned, so the title goes first.
                let object = title.object().bind(py).clone();
                let ownership = registry::ownership_of(py, address(&object));
                drop(title);
                close(&object, ownership.is_some_and(|it| it.is_shared))
            }
            Kind::Pointer { address, free, charge: _charge } => {
                free.call1(py, (address,)).map(drop)
            }
        };
        Python::try_attach(release).unwrap_or(Ok(()))
    }
}
