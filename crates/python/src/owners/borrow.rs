//! What `shared.borrow()` returns.

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use torcharena_core::scope::{Loan, Owner};

use super::handle::Handle;
use super::payload::Payload;
use crate::host::ArenaError;

/// The loan starts on entry, so one that is never entered keeps nothing open.
#[pyclass(frozen, module = "torcharena._native")]
pub struct Borrow {
    shared: Py<Handle>,
    /// Never locked while Python code runs.
    entered: Mutex<Option<Entered>>,
}

struct Entered {
    /// The payload has one reference for all loans, and only the handle shows it to the collector.
    /// This one tells the collector that the borrower needs the object too.
    object: Py<PyAny>,
    loan: Loan<Payload>,
}

impl Borrow {
    pub fn new(shared: &Bound<'_, Handle>) -> PyResult<Self> {
        shared.get().check_is_usable(shared.py())?;
        Ok(Self { shared: shared.clone().unbind(), entered: Default::default() })
    }

    pub fn enter(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let loan = self.shared.get().lend(py)?;
        let (object, mut entered) = (loan.object().clone_ref(py), self.entered());
        if entered.is_some() {
            return Err(ArenaError::new_err(
                "this borrow is in use. Call borrow() once for each block.",
            ));
        }
        *entered = Some(Entered { object: object.clone_ref(py), loan });
        Ok(object)
    }

    /// Closes the value if it has been replaced or closed, and this was its last borrow.
    pub fn end(&self) -> PyResult<()> {
        let Some(Entered { object, loan }) = self.entered().take() else { return Ok(()) };
        drop(object);
        loan.end().map_or(Ok(()), Owner::release)
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.shared)?;
        visit.call(self.entered().as_ref().map(|entered| &entered.object))
    }

    fn entered(&self) -> MutexGuard<'_, Option<Entered>> {
        self.entered.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
