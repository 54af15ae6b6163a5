//! Moves tensors and handles between arenas: `keep`, `escape` and `adopt`.

use std::rc::Rc;

use pyo3::prelude::*;
use torcharena_core::budget::Charge;
use torcharena_torch::allocator;

use crate::arenas::{Arena, BIRTHS};
use crate::cpython::{address, user_line};
use crate::host::{self, callbacks};
use crate::owners::{self, Handle, as_handles};
use crate::reach::backward::grad_of;
use crate::reach::{Reach, search};
use crate::release;

pub fn keep(obj: &Bound<'_, PyAny>) {
    if !allocator::is_installed() {
        return;
    }
    let found = search(obj, Reach::Generous);
    found.objects().for_each(|object| BIRTHS.write(obj.py()).keep(address(object)));
    for (tensor, facts) in found.tensors.iter().filter_map(|it| Some((it, host::facts(it)?))) {
        facts.with_charge(Charge::keep);
        grad_of(tensor, &facts).map(|grad| grad.facts().with_charge(Charge::keep));
    }
    for facts in found.storages.iter().filter_map(host::storage_facts) {
        facts.with_charge(Charge::keep);
    }
    for handle in as_handles(&found.handles) {
        handle.with_charge(Charge::keep);
    }
}

pub fn escape(arena: &Rc<Arena>, obj: &Bound<'_, PyAny>) {
    for object in search(obj, Reach::Generous).objects() {
        BIRTHS.write(obj.py()).escape(arena, address(object), unpooled_bytes(object));
    }
}

/// Hands all that is left in a closed arena to the enclosing one.
#[inline]
pub(super) fn escape_all(py: Python<'_>, arena: &Rc<Arena>) {
    BIRTHS.write(py).escape_all(py, arena, unpooled_bytes);
}

pub fn adopt(arena: &Rc<Arena>, obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, found) = (obj.py(), owners::releasable(obj, "adopt")?);
    if found.modules.iter().any(owners::has_native_state) {
        let text = "adopt() cannot release the weights of a TorchScript or quantized module, which \
                    native code keeps. Use own() or release() for it.";
        callbacks(py).warn_once(py, text, (&user_line(py, None)).into())?;
    }
    for object in found.objects().filter(|it| !is_released(it)) {
        let is_handle = object.is_instance_of::<Handle>();
        // SAFETY: an open arena means that the hooks are installed, and both they and handles
        // remove their records.
        unsafe { BIRTHS.write(obj.py()).adopt(arena, address(object), is_handle) };
    }
    Ok(())
}

/// For a tensor or a handle.
pub fn is_released(object: &Bound<'_, PyAny>) -> bool {
    object.cast::<Handle>().map_or_else(|_| release::is_released(object), |it| !it.get().is_open())
}

fn unpooled_bytes(object: &Bound<'_, PyAny>) -> usize {
    host::facts(object).map_or(0, |facts| facts.unpooled_bytes())
}
