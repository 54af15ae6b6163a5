//! Knows the frames through which torch calls each module, and each optimizer's `step`, and those of
//! `torch.load`.

use std::sync::OnceLock;

use pyo3::prelude::*;

use crate::cpython::{Frame, ThisThread, address};
use crate::host::host;

/// Their code objects, which are kept alive so that the addresses stay theirs.
static CODE: OnceLock<[(usize, Py<PyAny>); 3]> = OnceLock::new();

#[derive(Clone, Copy)]
pub(super) enum Call {
    /// With the module's address.
    Module(usize),
    OptimizerStep,
    Load,
}

pub fn prepare(py: Python<'_>) -> PyResult<()> {
    if CODE.get().is_none() {
        let module = host(py).module.bind(py).getattr("_wrapped_call_impl")?;
        let step = host(py).optimizer.bind(py).call_method1("profile_hook_step", (&module,))?;
        let load = py.import("torch.serialization")?.getattr("load")?;
        let code =
            [module.getattr("__code__")?, step.getattr("__code__")?, load.getattr("__code__")?];
        CODE.get_or_init(|| code.map(|code| (address(&code), code.unbind())));
    }
    Ok(())
}

/// It needs no GIL.
pub(super) fn call_in(frame: Frame) -> Option<Call> {
    let [(module, _), (step, _), (load, _)] = CODE.get()?;
    match frame.code_address() {
        // SAFETY: it is a method, so it has `self`.
        code if code == *module => Some(Call::Module(unsafe { frame.first_variable_address() })),
        code if code == *step => Some(Call::OptimizerStep),
        code if code == *load => Some(Call::Load),
        _ => None,
    }
}

/// It makes no Python object.
pub fn is_in_module_call(py: Python<'_>) -> bool {
    ThisThread::attached(py).frames().any(|frame| matches!(call_in(frame), Some(Call::Module(_))))
}
