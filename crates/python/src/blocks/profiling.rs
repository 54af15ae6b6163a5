//! The moments at which ledgers and profiles need something of the arenas.

use std::any::Any;

use pyo3::prelude::*;
use torcharena_torch::graph::Edge;

use crate::arenas::{Arena, BIRTHS, samples};
use crate::limits::payer;
use crate::profile::{Ledger, roles};

/// Gives every block the role that it has now. Call it for a report, and before the block's end.
#[cold]
pub fn bring_up_to_date(py: Python<'_>, arena: &Arena) {
    let births = BIRTHS.read(py);
    let is_inside = |own: &std::rc::Rc<Arena>| own.lineage().any(|it| std::ptr::eq(&*it, arena));
    // What was kept has no arena, but its graph may still be charged to this one.
    let candidates = births.iter().filter(|(_, it)| it.arena().as_ref().is_none_or(is_inside));
    let tensors: Vec<_> =
        candidates.filter_map(|(address, _)| births.object(py, address)).collect();
    drop(births);
    roles::label_everything(py, tensors.into_iter());
}

pub fn before_backward(py: Python<'_>, roots: &[Edge]) {
    samples::hear_use(py, BIRTHS.read(py).serial);
    payer::with_payer(|payer| {
        let observers = payer.observers().map(|observer| &**observer as &dyn Any);
        observers.filter_map(<dyn Any>::downcast_ref).for_each(Ledger::note_backward);
    });
    if roles::are_wanted() {
        roles::backward_is_starting(py, roots);
    }
}
