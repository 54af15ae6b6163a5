//! Moves tensors and handles between arenas: `keep`, `escape`, `adopt` and `release`.

use std::rc::Rc;

use pyo3::prelude::*;

use crate::budget::Charge;
use crate::python::cpython::address;
use crate::python::host::{self, Cause};
use crate::python::owned::{self, Handle, as_handles};
use crate::python::reach::{Reach, search};
use crate::python::release::in_use::Patience;
use crate::python::release::{self, Failures, Reason};
use crate::python::tracking::{Arena, BIRTHS, Escape, hooks};

pub(crate) fn keep(obj: &Bound<'_, PyAny>) {
    if !hooks::are_installed() {
        return;
    }
    let found = search(obj, Reach::Generous);
    found.objects().for_each(|object| BIRTHS.write(obj.py()).keep(address(object)));
    for facts in found.tensors.iter().filter_map(host::facts) {
        facts.with_charge(Charge::leave_account);
        facts.grad.map(|grad| grad.facts().with_charge(Charge::leave_account));
    }
    for handle in as_handles(&found.handles) {
        handle.with_charge(Charge::leave_account);
    }
}

pub(crate) fn escape(arena: &Rc<Arena>, obj: &Bound<'_, PyAny>) {
    for object in search(obj, Reach::Generous).objects() {
        let how = Escape { on_purpose: true, unpooled_bytes: unpooled_bytes(object) };
        BIRTHS.write(obj.py()).escape(arena, address(object), how);
    }
}

/// Hands all that is left in a closed arena to the enclosing one.
#[inline]
pub(super) fn escape_all(py: Python<'_>, arena: &Rc<Arena>) {
    let mut births = BIRTHS.write(py);
    while let Some(member) = { arena.members.borrow().last().copied() } {
        let unpooled_bytes = births.object(py, member).map_or(0, |object| unpooled_bytes(&object));
        births.escape(arena, member, Escape { on_purpose: false, unpooled_bytes });
    }
    arena.members.take();
}

pub(crate) fn adopt(arena: &Rc<Arena>, obj: &Bound<'_, PyAny>) -> PyResult<()> {
    for object in owned::releasable(obj, "adopt")?.objects().filter(|it| !is_released(it)) {
        let is_handle = object.is_instance_of::<Handle>();
        // SAFETY: an open arena means that the hooks are installed, and both they and handles
        // remove their records.
        unsafe { BIRTHS.write(obj.py()).adopt(arena, address(object), is_handle) };
    }
    Ok(())
}

pub(crate) fn release(obj: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, found) = (obj.py(), owned::releasable(obj, "release")?);
    if let Ok(handle) = obj.cast::<Handle>() {
        return handle.get().close(py);
    }
    let mut failures = Failures::default();
    owned::close_all(&found.handles, &mut failures);
    failures.add(release::force(
        py,
        &found.tensors,
        &Reason::here(py, Cause::Release),
        Patience::Routine,
    ));
    failures.into_result(py, None)
}

/// For a tensor or a handle.
pub(crate) fn is_released(object: &Bound<'_, PyAny>) -> bool {
    object.cast::<Handle>().map_or_else(|_| release::is_released(object), |it| !it.get().is_open())
}

fn unpooled_bytes(object: &Bound<'_, PyAny>) -> usize {
    host::facts(object).map_or(0, |facts| facts.unpooled_bytes())
}
