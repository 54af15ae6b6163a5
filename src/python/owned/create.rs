//! `own(obj)` and `Resource(...)`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use super::close::close_value;
use super::handle::Handle;
use super::payload::Payload;
use super::registry;
use crate::budget::{Charge, Refusal};
use crate::python::cpython::{address, is_a};
use crate::python::host::{OutOfMemoryError, OwnershipError, host};
use crate::python::release;
use crate::python::tracking::hooks::Hooks;
use crate::python::tracking::{current, refusal};
use crate::sys::allocator::Router;

pub(crate) fn own(
    handle: &Bound<'_, Handle>,
    object: &Bound<'_, PyAny>,
    label: String,
) -> PyResult<()> {
    let host = host(object.py());
    if ![&host.tensor, &host.module, &host.optimizer].iter().any(|class| is_a(object, class)) {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "obj must be a tensor, module or optimizer, not {kind}"
        )));
    }
    if release::is_released(object) {
        return Err(release::released_error(object.py(), address(object)));
    }
    if let Some(line) = registry::owner_line(object.py(), address(object)) {
        return Err(OwnershipError::new_err(format!(
            "the handle made at {line} already owns this object. Use its transfer() to pass it on."
        )));
    }
    Handle::open(handle, Payload::value(object.clone().unbind(), close_value), label)
}

pub(crate) fn hold_pointer(
    handle: &Bound<'_, Handle>,
    address: Py<PyAny>,
    free: Py<PyAny>,
    bytes: usize,
    label: String,
) -> PyResult<()> {
    let charged = current::with_payer(|payer| {
        Charge::new(payer, bytes).map_err(|refused| (refused, Hooks::explain(payer, refused)))
    });
    match charged {
        Ok(charge) => Handle::open(handle, Payload::pointer(address, free, charge), label),
        Err((refused, mut message)) => {
            if let Refusal::OverLimit(over) = refused {
                message += &refusal::largest_lines(handle.py(), over.account, over.device);
            }
            // The caller may have no other copy of the address.
            free.call1(handle.py(), (address,))?;
            Err(OutOfMemoryError::new_err(format!("{message}\nThe {label} was freed.")))
        }
    }
}
