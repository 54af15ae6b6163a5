//! The moments at which ledgers and profiles need something of the arenas.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::arena::Arena;
use super::births::BIRTHS;
use super::current;
use super::profile::{self, Ledger, roles};
use crate::python::cpython::{self, AroundMethod, Original};
use crate::python::host::host;

/// Call it before an arena with a profile or a limit opens.
#[inline]
pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.load(Relaxed) {
        profile::prepare(py)?;
        cpython::hook_method::<Backward>(host(py).engine.bind(py))?;
        IS_INSTALLED.store(true, Relaxed);
    }
    Ok(())
}

/// Gives every block the role that it has now. Call it for a report, and before the block's end.
#[cold]
pub(crate) fn bring_up_to_date(py: Python<'_>, arena: &Arena) {
    let births = BIRTHS.read(py);
    let is_inside = |own: &std::rc::Rc<Arena>| own.lineage().any(|it| std::ptr::eq(&*it, arena));
    // What was kept has no arena, but its graph may still be charged to this one.
    let candidates = births.iter().filter(|(_, it)| it.arena().as_ref().is_none_or(is_inside));
    let tensors: Vec<_> =
        candidates.filter_map(|(address, _)| births.object(py, address)).collect();
    drop(births);
    roles::label_everything(py, tensors.into_iter());
}

/// Their blocks are about to leave the ledgers, and cannot be labelled afterwards.
#[inline]
pub(crate) fn before_keeping<'py>(py: Python<'py>, tensors: &[Bound<'py, PyAny>]) {
    if roles::are_wanted() {
        roles::label_graphs(py, tensors.iter().cloned());
    }
}

struct Backward;

impl AroundMethod for Backward {
    const NAME: &str = "run_backward";
    type Note = ();

    fn original() -> &'static Original {
        static ORIGINAL: Original = Original::new();
        &ORIGINAL
    }

    fn before(engine: &Bound<'_, PyAny>, arguments: &Bound<'_, PyTuple>) -> PyResult<()> {
        current::with_payer(|payer| {
            let observers = payer.observers().map(|observer| &**observer as &dyn Any);
            observers.filter_map(<dyn Any>::downcast_ref).for_each(Ledger::note_backward_line);
        });
        if roles::are_wanted() {
            let roots = arguments.get_item(0).ok().and_then(|it| it.cast_into::<PyTuple>().ok());
            roles::backward_is_starting(engine.py(), roots.into_iter().flatten());
        }
        Ok(())
    }

    fn after(_engine: &Bound<'_, PyAny>, (): (), _has_failed: bool) {}
}
