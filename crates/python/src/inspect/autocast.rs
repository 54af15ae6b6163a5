//! Autocast keeps the cast of each leaf until its outermost block ends, and the cast keeps the
//! leaf.

use pyo3::prelude::*;

use crate::host;
use crate::reach::backward::grad_of;

/// `c10::ScalarType::Float`.
const FLOAT32: i32 = 6;

/// Whether this thread is inside an autocast block.
pub(super) fn is_open(py: Python<'_>) -> PyResult<bool> {
    let torch = py.import("torch._C")?;
    torch.call_method0("autocast_increment_nesting")?;
    Ok(torch.call_method0("autocast_decrement_nesting")?.extract::<i32>()? > 0)
}

/// Whether it is of the kind that autocast caches, and native code other than its own gradient has
/// it.
pub(super) fn caches(tensor: &Bound<'_, PyAny>) -> bool {
    host::facts(tensor).is_some_and(|it| {
        let is_leaf = it.requires_grad && it.node().is_none() && it.base.is_none();
        let is_in_a_cycle = grad_of(tensor, &it).is_some_and(|grad| grad.facts().node().is_some());
        is_leaf && it.dtype == FLOAT32 && it.other_users() > 0 && !is_in_a_cycle
    })
}
