//! The class behind `Owned`, `Shared`, `Resource` and `Ticket`, and that of a borrow.

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use torcharena_core::os::thread_exit::ParkOnExit;

use crate::hooks::{Feature, require};
use crate::owners::{self, Borrow, Handle, threads};
use crate::release::Failures;

#[pymethods]
impl Handle {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self::default()
    }

    fn _own(slf: &Bound<'_, Self>, obj: &Bound<'_, PyAny>, label: String) -> PyResult<()> {
        let _call = threads::begin_call(slf.py())?;
        require(slf.py(), Feature::Release)?;
        owners::own(slf, obj, label)
    }

    fn _share(slf: &Bound<'_, Self>, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        let _call = threads::begin_call(slf.py())?;
        require(slf.py(), Feature::Release)?;
        owners::share(slf, obj)
    }

    fn _borrow(slf: &Bound<'_, Self>) -> PyResult<Borrow> {
        let _call = threads::begin_call(slf.py())?;
        Borrow::new(slf)
    }

    fn _replace(&self, obj: &Bound<'_, PyAny>) -> PyResult<()> {
        let _call = threads::begin_call(obj.py())?;
        owners::replace(self, obj)
    }

    fn _hold(
        slf: &Bound<'_, Self>,
        address: Py<PyAny>,
        free: Py<PyAny>,
        nbytes: usize,
        label: String,
    ) -> PyResult<()> {
        let _call = threads::begin_call(slf.py())?;
        require(slf.py(), Feature::Resource)?;
        owners::hold_pointer(slf, address, free, nbytes, label)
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
        end_of_block(self.close_from_any_thread(error.py()), error)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.describe(py)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

#[pymethods]
impl Borrow {
    fn __enter__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let _parking = ParkOnExit::new();
        self.enter(py)
    }

    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let _parking = ParkOnExit::new();
        end_of_block(self.end(), error)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.traverse(&visit)
    }
}

/// The block's own `error`, if it has one, wins over a failure to close.
fn end_of_block(closed: PyResult<()>, error: &Bound<'_, PyAny>) -> PyResult<()> {
    if error.is_none() {
        return closed;
    }
    let mut failures = Failures::default();
    failures.add(closed);
    failures.into_result(error.py(), Some(error))
}
