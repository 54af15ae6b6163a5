//! Tells the open profiles what their blocks are for, which is known only after they are allocated.
//!
//! A block must be labelled before it is freed. So a graph is read when backward is about to start,
//! when one of its tensors dies, and when a report is made.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use torcharena_core::profile::{ModuleName, Role};
use torcharena_torch::graph::Edge;
use torcharena_torch::object::unfinished_tensor;
use torcharena_torch::tensor::Facts;

use super::ledger::Ledger;
use super::modules::{self, Named};
use super::saved::Visited;
use super::state::{self, is_parameter, steady_facts};
use crate::cpython::{CollectorPaused, Gil, address};
use crate::host;

struct Open {
    ledgers: Vec<Arc<Ledger>>,
    visited: Visited,
    /// It had no storage yet when it was born.
    newest_parameter: Option<usize>,
    backward_passes: u64,
}

static OPEN: Gil<Open> = Gil::new(Open {
    ledgers: Vec::new(),
    visited: Visited::new(),
    newest_parameter: None,
    backward_passes: 0,
});
static IS_ANY_OPEN: AtomicBool = AtomicBool::new(false);

#[inline]
pub fn are_wanted() -> bool {
    IS_ANY_OPEN.load(Relaxed)
}

pub fn start(py: Python<'_>, ledger: &Arc<Ledger>) {
    OPEN.write(py).ledgers.push(ledger.clone());
    IS_ANY_OPEN.store(true, Relaxed);
}

pub fn stop(py: Python<'_>, ledger: &Arc<Ledger>) {
    label_newest_parameter(py);
    let mut open = OPEN.write(py);
    open.ledgers.retain(|it| !Arc::ptr_eq(it, ledger));
    if open.ledgers.is_empty() {
        (open.visited, open.backward_passes) = (Visited::new(), 0);
        IS_ANY_OPEN.store(false, Relaxed);
    }
}

/// Naming modules may let other threads run.
#[inline(never)]
pub fn before_a_birth(py: Python<'_>) {
    let _paused = CollectorPaused::new(py);
    if let Some(modules) = modules::fill_blanks(py) {
        label_state(py, &modules);
    }
}

/// The object is all zeros, and no table has it yet.
#[inline(never)]
pub fn tensor_is_born(object: &Bound<'_, PyAny>) {
    let py = object.py();
    label_newest_parameter(py);
    if is_parameter(object) {
        OPEN.write(py).newest_parameter = Some(address(object));
    }
}

/// # Safety
/// `address` must be that of a tensor object that has not been deallocated yet.
#[inline(never)]
pub unsafe fn tensor_is_dying(py: Python<'_>, address: usize) {
    label_newest_parameter(py);
    // SAFETY: promised by the caller.
    let Some((object, tensor)) = (unsafe { unfinished_tensor(py, address) }) else { return };
    let facts = tensor.facts();
    if is_parameter(&object) {
        label(py, &facts, Role::Parameter, None);
    } else if facts.node().is_some() {
        label_saved(py, Edge::as_it_stands(tensor), false);
    }
}

pub fn backward_is_starting(py: Python<'_>, roots: &[Edge]) {
    label_newest_parameter(py);
    roots.iter().for_each(|root| label_saved(py, Some(root.clone()), true));
    let mut open = OPEN.write(py);
    open.backward_passes += 1;
    let passes = open.backward_passes;
    drop(open);
    // An optimizer's state appears after the first pass, and may be gone before a report is made.
    if passes > 1 && passes.is_power_of_two() {
        label_state(py, &modules::name_all(py));
    }
}

/// For a report. `tensors` are those whose graphs may be new.
pub fn label_everything<'py>(py: Python<'py>, tensors: impl Iterator<Item = Bound<'py, PyAny>>) {
    let _paused = CollectorPaused::new(py);
    label_newest_parameter(py);
    for tensor in tensors {
        if steady_facts(&tensor).is_some_and(|facts| facts.node().is_some()) {
            label_saved(py, host::native(&tensor).and_then(Edge::as_it_stands), false);
        }
    }
    let modules = modules::fill_blanks(py).unwrap_or_else(|| modules::name_all(py));
    label_state(py, &modules);
}

fn label_saved(py: Python<'_>, root: Option<Edge>, is_for_backward: bool) {
    // Taken out, because letting go of a node can make another tensor die.
    let mut visited = mem::replace(&mut OPEN.write(py).visited, Visited::new());
    visited.walk(py, root, is_for_backward, |saved| {
        // A batch that is a slice of the data set does not make all that an activation.
        if saved.requires_grad || saved.logical_bytes() >= saved.storage_bytes / 2 {
            for ledger in &OPEN.read(py).ledgers {
                ledger.label(saved, Role::Activation, None, is_for_backward);
            }
        }
    });
    OPEN.write(py).visited = visited;
}

fn label_state(py: Python<'_>, modules: &[Named<'_>]) {
    state::each(py, modules, |facts, role, module| label(py, facts, role, module));
}

fn label_newest_parameter(py: Python<'_>) {
    let Some(address) = OPEN.write(py).newest_parameter.take() else { return };
    // SAFETY: had it died, `tensor_is_dying` would have taken the address.
    if let Some((_, tensor)) = unsafe { unfinished_tensor(py, address) } {
        label(py, &tensor.facts(), Role::Parameter, None);
    }
}

fn label(py: Python<'_>, tensor: &Facts, role: Role, module: Option<&ModuleName>) {
    OPEN.read(py).ledgers.iter().for_each(|ledger| ledger.label(tensor, role, module, false));
}
