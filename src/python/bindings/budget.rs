//! The class behind `Budget`, and the one that takes an arena's watchers to an executor.

use pyo3::prelude::*;

use super::{arguments, limit};
use crate::os::thread_exit::ParkOnExit;
use crate::python::block::{BudgetBlocks, Watchers};
use crate::python::census::{self, Subject};
use crate::python::host::Finding;
use crate::python::owned::threads;

#[pyclass(subclass, frozen, weakref, name = "Budget", module = "torcharena._native")]
pub(super) struct BudgetObject(BudgetBlocks);

#[pymethods]
impl BudgetObject {
    #[new]
    #[pyo3(signature = (limit, *, name=None))]
    fn new(
        py: Python<'_>,
        limit: Option<&Bound<'_, PyAny>>,
        name: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let limit = limit.map(limit::limit).transpose()?.unwrap_or_default();
        Ok(Self(BudgetBlocks::new(py, limit, name.map(arguments::name).transpose()?)))
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let _call = threads::begin_call(slf.py())?;
        slf.get().0.enter(slf.py())?;
        Ok(slf)
    }

    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let _parking = ParkOnExit::new();
        self.0.exit(error.py(), Some(error).filter(|error| !error.is_none()))
    }

    /// Live bytes, peak bytes and refusals.
    fn _stats(&self, device: &Bound<'_, PyAny>) -> PyResult<(usize, usize, u64)> {
        let (device, budget) = (limit::device(device)?, &self.0.budget);
        let account = budget.account();
        Ok((account.live_on(device), account.peak_on(device), budget.refusals_on(device)))
    }

    /// The groups of live tensors that it pays for.
    fn _census(&self, py: Python<'_>) -> PyResult<Vec<Finding>> {
        let (_call, _parking) = (threads::begin_call(py)?, ParkOnExit::new());
        census::take_fully(py, &Subject::Budget(self.0.budget.account().id()))
    }
}

#[pymethods]
impl Watchers {
    #[staticmethod]
    fn find(py: Python<'_>) -> Option<Self> {
        Self::around_caller(py)
    }

    fn __enter__(&mut self, py: Python<'_>) -> PyResult<()> {
        self.enter(py)
    }

    #[pyo3(signature = (*_outcome))]
    fn __exit__(&mut self, _outcome: &Bound<'_, PyAny>) -> PyResult<()> {
        self.exit(_outcome.py())
    }
}
