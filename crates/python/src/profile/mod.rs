//! Gives each block of an arena its line, module and role, for the peak and for refusals.
//!
//! `ledger` hears of blocks from the allocator, without the GIL, and `whereabouts` says where from.
//! What needs the GIL is added later: names by `modules`, and the rest by `roles`.

mod before;
mod ledger;
mod modules;
pub mod roles;
mod saved;
mod state;
mod whereabouts;
mod wrappers;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use torcharena_core::budget::{Budget, Device, Limits};
use torcharena_core::leaks::Line;
use torcharena_core::os::generation::Generation;
use torcharena_core::profile::{Source, Sum};

use crate::cpython::CollectorPaused;
use crate::host::host;

pub use ledger::{Contents, Coverage, Ledger, ledger_at_refusal};
pub use saved::Visited;
pub use state::{each_weight, expects_backward, steady_facts};
pub use wrappers::{is_in_module_call, prepare};

/// What an arena with a limit or a profile has. With only a limit, it knows only the large blocks.
pub struct Attribution {
    pub ledger: Arc<Ledger>,
    /// What was alive as a profile began.
    pub before: Vec<(Device, Source, Sum)>,
}

/// For a parent that is about to fork, so that its child need not look for them.
#[pyfunction]
pub fn list_modules(py: Python<'_>) {
    let _paused = CollectorPaused::new(py);
    for class in [&host(py).module, &host(py).optimizer] {
        modules::instances(py, class);
    }
}

impl Attribution {
    #[inline(never)]
    pub fn open(
        py: Python<'_>,
        coverage: Coverage,
        limits: &Limits,
        line: &Line,
        budget: &mut Budget,
    ) -> Self {
        let (is_profile, mut before) = (coverage != Coverage::Limit, Vec::new());
        let is_forked = coverage == Coverage::WholeProgram && Generation::has_forked();
        if is_profile {
            modules::SPARES_THE_HEAP.store(is_forked, Relaxed);
        }
        if is_profile && !is_forked {
            let _paused = CollectorPaused::new(py);
            before = before::measure(py, &modules::name_all(py));
        }
        let ledger = Arc::new(Ledger::new(coverage, limits, line, budget.account().id()));
        budget.observe(ledger.clone());
        if is_profile {
            roles::start(py, &ledger);
        }
        Self { ledger, before }
    }

    /// For a profile, whose figures can still be read afterwards.
    #[cold]
    pub fn close(&self, py: Python<'_>) {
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
