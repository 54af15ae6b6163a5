//! Knows which tensors a native call is using right now.
//!
//! A tensor's methods borrow its native handle and let go of the GIL, so taking the handle away
//! under one would crash it. Other arguments are copied, and are safe. So the calls of methods are
//! counted, once a feature needs that. Those that began before that are found once, from the
//! stacks.

use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cpython::{
    self, CallId, CollectorPaused, Gil, OnReturn, address, can_refer, class_name, each_referent,
    is_of_native_class,
};
use crate::host::{self, host};

/// An instruction that was running when counting began.
type EarlyCall = (CallId, usize);

/// By the address of a tensor that they may be using. `None` until counting begins.
static EARLY_CALLS: Gil<Option<FxHashMap<usize, Vec<EarlyCall>>>> = Gil::new(None);

/// Call it once.
pub fn start_counting<H: OnReturn>(py: Python<'_>) -> PyResult<()> {
    cpython::count_calls::<H>(host(py).tensor_base.bind(py), is_in_place)?;
    let early = find_early_calls(py)?;
    *EARLY_CALLS.write(py) = Some(early);
    Ok(())
}

/// `add_`, `__iadd__` and `__setitem__`, but not `__add__` or `__int__`.
fn is_in_place(method: &str) -> bool {
    match method.strip_prefix("__") {
        Some("int__" | "index__" | "invert__") => false,
        Some(operator) => operator.starts_with('i') || operator == "setitem__",
        None => method.ends_with('_'),
    }
}

/// The answer holds until the GIL is next released. Calls must be counted.
pub fn is_in_use(py: Python<'_>, tensor: usize) -> bool {
    is_in_early_call(py, tensor) || cpython::is_in_call(py, tensor)
}

/// Whether a native call may be replacing the tensor's storage, node or gradient. The answer holds
/// until the GIL is next released.
pub fn may_be_changing(tensor: &Bound<'_, PyAny>) -> bool {
    let (py, tensor) = (tensor.py(), address(tensor));
    if EARLY_CALLS.read(py).is_some() {
        return cpython::is_being_changed(py, tensor) || is_in_early_call(py, tensor);
    }
    // With no method wrapped, any call that another thread has passed it to may be.
    cpython::operands_of_other_threads(py).map_or(true, |operands| operands.contains(&tensor))
}

fn is_in_early_call(py: Python<'_>, tensor: usize) -> bool {
    let early = EARLY_CALLS.read(py).as_ref().and_then(|calls| calls.get(&tensor).cloned());
    let Some(early) = early else { return false };
    // Unsure means wait.
    let Ok(running) = cpython::running_calls(py) else { return true };
    let is_running = running.iter().any(|it| early.contains(&(it.call, it.position)));
    if !is_running && let Some(calls) = &mut *EARLY_CALLS.write(py) {
        calls.remove(&tensor);
    }
    is_running
}

fn find_early_calls(py: Python<'_>) -> PyResult<FxHashMap<usize, Vec<EarlyCall>>> {
    let _paused = CollectorPaused::new(py);
    let calls = cpython::running_calls(py)?;
    // An operand may have been freed, so only those that the collector lists are looked into.
    let operands: FxHashSet<_> = calls.iter().flat_map(|call| call.operands.clone()).collect();
    let heap = py.import("gc")?.call_method0("get_objects")?.try_iter()?.flatten();
    let alive: FxHashMap<_, _> = heap
        .map(|object| (address(&object), object))
        .filter(|it| operands.contains(&it.0))
        .collect();

    let mut by_tensor = FxHashMap::<_, Vec<_>>::default();
    for call in &calls {
        let objects = call.operands.iter().filter_map(|operand| alive.get(operand));
        // A `for` keeps its iterator on the stack, but hands out the items itself.
        let objects = objects.filter(|object| !class_name(object).ends_with("_iterator"));
        let (held, has_method) = inside_native_objects(objects.cloned().collect());
        // What an outer frame passes on to Python code is used by calls that have frames too.
        let held = held.into_iter().filter(|_| call.is_innermost || has_method);
        for tensor in held.chain(call.operands.iter().copied()) {
            by_tensor.entry(tensor).or_default().push((call.call, call.position));
        }
    }
    Ok(by_tensor)
}

/// The tensors that native code reaches through these, as `sum` does through a list or a `partial`
/// through its bound method. Also says whether a tensor's native method is among them.
fn inside_native_objects(mut work: Vec<Bound<'_, PyAny>>) -> (Vec<usize>, bool) {
    const LEAD_TO_PYTHON_CODE: [&str; 6] =
        ["function", "method", "module", "generator", "coroutine", "frame"];
    let (mut seen, mut tensors, mut has_method) = (FxHashSet::default(), Vec::new(), false);
    while let Some(object) = work.pop() {
        let name = class_name(&object);
        if host::native(&object).is_some() {
            tensors.push(address(&object));
        } else if is_of_native_class(&object)
            && !object.is_instance_of::<PyType>()
            && !LEAD_TO_PYTHON_CODE.contains(&&*name)
            && seen.insert(address(&object))
        {
            let is_method = matches!(&*name, "builtin_function_or_method" | "method_descriptor");
            each_referent(&object, |part| {
                let is_a_tensors =
                    host::native(part).is_some() || part.is(&host(part.py()).tensor_base);
                has_method |= is_method && is_a_tensors;
                work.extend(can_refer(part).then(|| part.clone()));
            });
        }
    }
    (tensors, has_method)
}
