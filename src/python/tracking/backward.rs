//! Makes what a backward pass does on autograd's threads belong to its caller.

use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::arena::Arena;
use super::{current, loans};
use crate::python::cpython::{AroundMethod, Original, hook_method};
use crate::python::host::host;
use crate::sys::cuda;
use crate::sys::loan::Lending;

pub(crate) fn lend_to_passes(py: Python<'_>) -> PyResult<()> {
    hook_method::<Lend>(host(py).engine.bind(py))
}

struct Lend;

impl AroundMethod for Lend {
    const NAME: &str = "run_backward";
    type Note = Option<usize>;

    fn original() -> &'static Original {
        static ORIGINAL: Original = Original::new();
        &ORIGINAL
    }

    fn before(engine: &Bound<'_, PyAny>, _arguments: &Bound<'_, PyTuple>) -> PyResult<Self::Note> {
        // The CPU's nodes run on the caller's own thread.
        if !cuda::has_started() {
            return Ok(None);
        }
        let arena = current::arena(engine.py());
        let lineage = arena.iter().flat_map(Arena::lineage);
        let limited = lineage.take_while(|it| it.account().is_limited());
        let name = |arena: Rc<Arena>| (arena.account().id(), arena.describe());
        let names = limited.filter(|it| !it.options.limit.by_device.is_empty()).map(name).collect();
        let lend = || current::with_payer(|payer| Lending::begin(payer, names));
        Ok(Some(loans::begin(engine.py(), lend, arena, current::thread_id())))
    }

    fn after(engine: &Bound<'_, PyAny>, loan: Self::Note, _has_failed: bool) {
        // SAFETY: `before` ran on this thread.
        loan.inspect(|&loan| unsafe { loans::end(engine.py(), loan) });
    }
}
