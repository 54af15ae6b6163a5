//! Notices work that an arena's limit does not cover: that of the tasks and threads which it starts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use super::statement::Statement;
use crate::budget::{Bytes, Limits, SharedBudget};
use crate::leaks::Line;
use crate::python::host::callbacks;
use crate::python::tracking::budgets::{self, Cover};
use crate::python::tracking::{Arena, Attachment, Options, Purpose};

pyo3::import_exception!(torcharena._errors, ArenaWarning);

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

    /// Warns if anything went past the limit.
    pub(super) fn finish(self, py: Python<'_>, arena: &Arena) -> PyResult<()> {
        self.cover.end(py)?;
        let account = self.budget.account();
        for device in account.devices() {
            let limit = arena.options.limit.by_device.on(device);
            if let Some(limit) = limit.filter(|&limit| account.peak_on(device) > limit) {
                let text = format!(
                    "{} has a limit of {} on {device}, but work that it started on another task \
                     or thread took the total past that. An arena covers one thread and task. To \
                     cover such work, use `with Budget(...):`, and its bind() for an executor.",
                    arena.describe(),
                    Bytes(limit),
                );
                warn(py, &text, &arena.site.line)?;
            }
        }
        Ok(())
    }
}

/// Python's filters decide how often it shows. By default that is once for each line and text.
fn warn(py: Python<'_>, text: &str, line: &Line) -> PyResult<()> {
    static SHOWN: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let shown = SHOWN.get_or_init(py, || PyDict::new(py).unbind());
    let (class, module) = (py.get_type::<ArenaWarning>(), line.file.trim_end_matches(".py"));
    let arguments = (text, class, &*line.file, line.number, module, shown);
    py.import("warnings")?.call_method1("warn_explicit", arguments).map(drop)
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
