//! Knows which tensors a native call is using right now.
//!
//! A tensor's methods borrow its native handle and let go of the GIL, so taking the handle away
//! under one would crash it. Other arguments are copied, and are safe. So the calls of methods are
//! counted, from the import on. Those that began before that are found once, from the stacks.

use pyo3::prelude::*;
use pyo3::types::PyCFunction;
use rustc_hash::FxHashMap;

use crate::python::cpython::{
    self, AnyThreadWithGil, CallId, CollectorPaused, Gil, OnReturn, address, each_referent,
};
use crate::python::host::{self, host};

/// An instruction that was running when counting began.
type EarlyCall = (CallId, usize);

/// By the address of a tensor that they may be using. `None` until counting begins.
struct EarlyCalls(Option<FxHashMap<usize, Vec<EarlyCall>>>);

// SAFETY: it holds only numbers.
unsafe impl AnyThreadWithGil for EarlyCalls {}

static EARLY_CALLS: Gil<EarlyCalls> = Gil::new(EarlyCalls(None));

/// A second call does nothing.
pub(super) fn start_counting<H: OnReturn>(py: Python<'_>) -> PyResult<()> {
    if EARLY_CALLS.read(py).0.is_some() {
        return Ok(());
    }
    EARLY_CALLS.write(py).0 = Some(FxHashMap::default());
    cpython::count_calls::<H>(host(py).tensor_base.bind(py), is_in_place)?;
    let early = find_early_calls(py)?;
    EARLY_CALLS.write(py).0 = Some(early);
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

/// The answer holds until the GIL is next released.
pub(super) fn is_in_use(py: Python<'_>, tensor: usize) -> bool {
    let early = EARLY_CALLS.read(py).0.as_ref().and_then(|calls| calls.get(&tensor).cloned());
    let is_still_running = |early: Vec<EarlyCall>| {
        // Unsure means wait.
        let Ok(running) = cpython::running_calls(py) else { return true };
        running.iter().any(|it| early.contains(&(it.call, it.position)))
    };
    early.is_some_and(is_still_running) || cpython::is_in_call(py, tensor)
}

fn find_early_calls(py: Python<'_>) -> PyResult<FxHashMap<usize, Vec<EarlyCall>>> {
    let _paused = CollectorPaused::new(py);
    let (collector, mut by_operand) = (py.import("gc")?, FxHashMap::<_, Vec<_>>::default());
    for running in cpython::running_calls(py)? {
        for operand in running.operands {
            by_operand.entry(operand).or_default().push((running.call, running.position));
        }
    }
    // An operand may have been freed, so only those that the collector lists are looked into.
    let mut by_tensor = FxHashMap::<_, Vec<_>>::default();
    for object in collector.call_method0("get_objects")?.try_iter()?.flatten() {
        let Some(calls) = by_operand.get(&address(&object)) else { continue };
        // The tensor itself, its bound method, or something like `map` that holds such a method.
        let (mut candidates, mut methods) = (vec![object.clone()], vec![object.clone()]);
        each_referent(&object, |referent| methods.push(referent.clone()));
        for method in methods.iter().filter(|it| it.is_instance_of::<PyCFunction>()) {
            each_referent(method, |bound| candidates.push(bound.clone()));
        }
        for tensor in candidates.iter().filter(|it| host::native(it).is_some()) {
            by_tensor.entry(address(tensor)).or_default().extend(calls);
        }
    }
    Ok(by_tensor)
}
