//! Notices work that an arena's limit does not cover: that of the tasks and threads which it starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use super::statement::Statement;
use crate::budget::{Bytes, Limits, SharedBudget};
use crate::python::host::callbacks;
use crate::python::tracking::budgets::{self, Cover};
use crate::python::tracking::{Arena, Attachment, Options, Purpose};

/// A budget with no limit, which counts all that inherits the arena's context.
pub(super) struct Watcher {
    budget: Arc<SharedBudget>,
    cover: Cover,
}

impl Watcher {
    #[inline]
    pub(super) fn start(
        py: Python<'_>,
        options: &Options,
        statement: &Statement,
    ) -> PyResult<Option<Self>> {
        // Any other arena shares its context with code that is not meant to be inside it.
        let has_own_context =
            statement.attachment != Attachment::Floating && statement.generator.is_none();
        if options.limit.by_device.is_empty()
            || options.dry_run
            || options.purpose == Purpose::WholeProgram
            || !has_own_context
        {
            return Ok(None);
        }
        static WATCHES_EXECUTORS: AtomicBool = AtomicBool::new(false);
        if !WATCHES_EXECUTORS.swap(true, Relaxed) {
            callbacks(py).watch_executors(py)?;
        }
        let budget = Arc::new(SharedBudget::new(&Limits::default(), None));
        Ok(Some(Self { cover: Cover::begin(py, Some(budget.clone()), None)?, budget }))
    }

    /// Says what went past the limit, if anything did.
    pub(super) fn finish(self, py: Python<'_>, arena: &Arena) -> PyResult<Option<String>> {
        self.cover.end(py)?;
        let account = self.budget.account();
        Ok(account.devices().into_iter().find_map(|device| {
            let (peak, limit) =
                (account.peak_on(device), arena.options.limit.by_device.on(device)?);
            (peak > limit).then(|| {
                format!(
                    "has a limit of {} on {device}, but work that it started on another task or \
                     thread used {}. An arena covers one thread and task. To cover such work, use \
                     `with Budget(...):`, and its bind() for an executor.",
                    Bytes(limit),
                    Bytes(peak),
                )
            })
        }))
    }
}

/// The watchers of the arenas that submit a job to an executor, for the job to enter.
#[pyclass(module = "torcharena._native")]
pub(crate) struct Watchers {
    budgets: Vec<Arc<SharedBudget>>,
    covers: Vec<Cover>,
}

impl Watchers {
    pub(crate) fn around_caller(py: Python<'_>) -> Option<Self> {
        let budgets = budgets::watchers(py);
        (!budgets.is_empty()).then(|| Self { budgets, covers: Vec::new() })
    }

    pub(crate) fn enter(&mut self, py: Python<'_>) -> PyResult<()> {
        let covers = self.budgets.iter().map(|budget| Cover::begin(py, Some(budget.clone()), None));
        self.covers = covers.collect::<PyResult<_>>()?;
        Ok(())
    }

    pub(crate) fn exit(&mut self, py: Python<'_>) -> PyResult<()> {
        self.covers.drain(..).rev().try_for_each(|cover| cover.end(py))
    }
}
