//! The class behind `Budget`.

use pyo3::prelude::*;
use torcharena_core::budget::Figures;
use torcharena_core::os::thread_exit::ParkOnExit;

use super::{arguments, limit};
use crate::blocks::BudgetBlocks;
use crate::hooks::{Feature, require};
use crate::host::{Finding, host};
use crate::inspect::{self, Subject};
use crate::owners::threads;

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
        let (py, blocks) = (slf.py(), &slf.get().0);
        if host(py).enabled {
            require(py, Feature::Budget)?;
            if !blocks.budget.limits.is_empty() {
                require(py, Feature::Limit)?;
            }
        }
        blocks.enter(py)?;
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
        let Figures { live, peak, refusals } = self.0.budget.figures_on(limit::device(device)?);
        Ok((live, peak, refusals))
    }

    /// The groups of live tensors that it pays for.
    fn _census(&self, py: Python<'_>) -> PyResult<Vec<Finding>> {
        let (_call, _parking) = (threads::begin_call(py)?, ParkOnExit::new());
        inspect::take_fully(py, &Subject::Budget(self.0.budget.id))
    }
}
