//! Gathers the errors of releases, so that none stops another.

use pyo3::exceptions::PyBaseExceptionGroup;
use pyo3::prelude::*;

#[derive(Default)]
pub struct Failures(Vec<PyErr>);

impl Failures {
    pub fn add(&mut self, outcome: PyResult<()>) {
        self.0.extend(outcome.err());
    }

    /// The block's own exception wins, and gets the failures as notes.
    pub fn into_result(self, py: Python<'_>, own: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let Some(own) = own else {
            let errors: Vec<_> = self.0.into_iter().map(|error| error.into_value(py)).collect();
            return match errors.is_empty() {
                true => Ok(()),
                false => Err(PyBaseExceptionGroup::new_err(("some releases failed", errors))),
            };
        };
        for error in self.0 {
            drop(own.call_method1("add_note", (format!("A release failed as well: {error}"),)));
        }
        Ok(())
    }
}
