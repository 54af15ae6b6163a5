//! Gives each block of an arena its line, module and role, for the peak and for refusals.
//!
//! `ledger` hears of blocks from the allocator, without the GIL, and `whereabouts` says where from.
//! What needs the GIL is added later: names by `modules`, and the rest by `roles`.

mod before;
mod ledger;
mod modules;
pub(super) mod roles;
mod saved;
mod state;
mod whereabouts;
mod wrappers;

use std::sync::Arc;

use pyo3::prelude::*;

use super::options::Options;
use crate::budget::{Budget, Device};
use crate::leaks::Line;
use crate::profile::{Source, Sum};
use crate::python::cpython::CollectorPaused;
pub(super) use {
    ledger::{Contents, Ledger, ledger_at_refusal},
    saved::Visited,
    state::steady_facts,
};

/// What an arena with a limit or a profile has. With only a limit, it knows only the large blocks.
pub(crate) struct Attribution {
    pub(crate) ledger: Arc<Ledger>,
    /// What was alive as a profile began.
    pub(crate) before: Vec<(Device, Source, Sum)>,
}

pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    wrappers::prepare(py)?;
    state::prepare(py)
}

impl Attribution {
    #[inline(never)]
    pub(super) fn open(
        py: Python<'_>,
        options: &Options,
        line: &Line,
        budget: &mut Budget,
    ) -> Self {
        let mut before = Vec::new();
        if options.has_profile() {
            let _paused = CollectorPaused::new(py);
            before = before::measure(py, &modules::name_all(py));
        }
        let ledger = Arc::new(Ledger::new(options, line, budget.account().id()));
        budget.observe(ledger.clone());
        if options.has_profile() {
            roles::start(py, &ledger);
        }
        Self { ledger, before }
    }

    /// For a profile, whose figures can still be read afterwards.
    #[cold]
    pub(crate) fn close(&self, py: Python<'_>) {
        roles::stop(py, &self.ledger);
        self.ledger.stop();
    }
}

impl Drop for Attribution {
    /// Each block that survives the arena holds the ledger, so that must not stay large.
    fn drop(&mut self) {
        self.ledger.empty();
    }
}
