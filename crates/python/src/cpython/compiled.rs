//! Knows the frames through which torch runs compiled code. Nothing is imported for that.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::frame::ThisThread;
use super::object::address;

/// A kernel's launcher is a few calls deep.
const LAUNCH_DEPTH: usize = 6;

struct Function {
    module: &'static str,
    path: &'static [&'static str],
    code: OnceLock<Py<PyAny>>,
}

static LAUNCH: Function =
    Function::new("torch._inductor.runtime.triton_heuristics", &["CachingAutotuner", "run"]);
static ALIGNMENT: Function = Function::new("torch._inductor.utils", &["copy_misaligned_inputs"]);

impl Function {
    const fn new(module: &'static str, path: &'static [&'static str]) -> Self {
        Self { module, path, code: OnceLock::new() }
    }

    /// Among this many of the thread's innermost frames.
    fn is_running(&self, py: Python<'_>, depth: usize) -> bool {
        if self.code.get().is_none() {
            self.find(py).inspect(|code| _ = self.code.set(code.clone().unbind()));
        }
        let Some(code) = self.code.get().map(|code| address(code.bind(py))) else { return false };
        ThisThread::attached(py).frames().take(depth).any(|frame| frame.code_address() == code)
    }

    fn find<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyAny>> {
        let module = imported(py, self.module)?;
        self.path.iter().chain(&["__code__"]).try_fold(module, |it, name| it.getattr(name).ok())
    }
}

fn imported<'py>(py: Python<'py>, name: &str) -> Option<Bound<'py, PyAny>> {
    // SAFETY: the GIL is held, and the interpreter keeps its dictionary of modules alive.
    let modules = unsafe { Bound::from_borrowed_ptr(py, pyo3::ffi::PyImport_GetModuleDict()) };
    modules.cast_into::<PyDict>().ok()?.get_item(name).ok()?
}

/// Whether this thread is inside a compiled graph, forward or backward.
pub fn is_in_compiled_graph(py: Python<'_>) -> bool {
    let wrappers = imported(py, "torch._functorch._aot_autograd.runtime_wrappers");
    wrappers.and_then(|it| it.getattr("__dict__").ok()).is_some_and(|wrappers| {
        ThisThread::attached(py).frames().filter_map(|it| it.globals(py)).any(|it| it.is(&wrappers))
    })
}

/// Whether Inductor is taking a tensor's address for one launch of a kernel, or to see its alignment.
pub fn is_address_for_inductor(py: Python<'_>) -> bool {
    ALIGNMENT.is_running(py, 1) || LAUNCH.is_running(py, LAUNCH_DEPTH)
}
