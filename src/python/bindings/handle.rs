//! The class behind `Owned`, `Resource` and `Ticket`.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::os::thread_exit::ParkOnExit;
use crate::python::owned::{self, Handle, threads};
use crate::python::release::Failures;

#[pymethods]
impl Handle {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self::default()
    }

    fn _own(slf: &Bound<'_, Self>, obj: &Bound<'_, PyAny>, label: String) -> PyResult<()> {
        let _call = threads::begin_call(slf.py())?;
        owned::own(slf, obj, label)
    }

    fn _hold(
        slf: &Bound<'_, Self>,
        address: Py<PyAny>,
        free: Py<PyAny>,
        nbytes: usize,
        label: String,
    ) -> PyResult<()> {
        let _call = threads::begin_call(slf.py())?;
        owned::hold_pointer(slf, address, free, nbytes, label)
    }

    fn _object(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let _call = threads::begin_call(py)?;
        self.object(py)
    }

    fn _transfer(&self, ticket: &Bound<'_, Self>) -> PyResult<()> {
        let _call = threads::begin_call(ticket.py())?;
        self.transfer(ticket)
    }

    fn _claim(&self, handle: &Bound<'_, Self>) -> PyResult<()> {
        let _call = threads::begin_call(handle.py())?;
        self.claim(handle)
    }

    /// The `__del__` of every handle.
    fn _abandon(&self, py: Python<'_>) -> PyResult<()> {
        let _parking = ParkOnExit::new();
        self.abandon(py)
    }

    /// Releases what the handle owns. A second call does nothing.
    #[pyo3(name = "close")]
    fn close_from_python(&self, py: Python<'_>) -> PyResult<()> {
        let _call = threads::begin_call(py)?;
        self.close(py)
    }

    fn __enter__(slf: &Bound<'_, Self>) -> PyResult<Py<PyAny>> {
        let object = slf.get()._object(slf.py())?;
        Ok(if slf.get().owns_a_value() { object } else { slf.clone().into_any().unbind() })
    }

    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let _parking = ParkOnExit::new();
        let closed = self.close_from_any_thread(error.py());
        if error.is_none() {
            return closed;
        }
        let mut failures = Failures::default();
        failures.add(closed);
        failures.into_result(error.py(), Some(error))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.describe(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}
