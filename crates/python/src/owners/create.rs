//! `own(obj)`, `share(obj)` and `Resource(...)`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use torcharena_core::budget::{Charge, Refusal};
use torcharena_torch::allocator::Router;

use super::close::close_value;
use super::handle::Handle;
use super::payload::Payload;
use super::registry::{self, Ownership, Title};
use crate::cpython::{address, is_a, user_line};
use crate::host::{OutOfMemoryError, OwnershipError, host};
use crate::limits::{Payers, payer, refusal};
use crate::release;

pub fn own(handle: &Bound<'_, Handle>, object: &Bound<'_, PyAny>, label: String) -> PyResult<()> {
    Handle::open(handle, take_ownership(object, false)?, label)
}

pub fn share(handle: &Bound<'_, Handle>, object: &Bound<'_, PyAny>) -> PyResult<()> {
    Handle::open_shared(handle, take_ownership(object, true)?)
}

/// `shared.replace(object)`. If that is refused, both values stay as they were.
pub fn replace(handle: &Handle, object: &Bound<'_, PyAny>) -> PyResult<()> {
    handle.check_is_usable(object.py())?;
    handle.replace(object.py(), take_ownership(object, true)?)
}

fn take_ownership(object: &Bound<'_, PyAny>, is_shared: bool) -> PyResult<Payload> {
    let host = host(object.py());
    let ownership = Ownership { line: user_line(object.py(), None), is_shared };
    if ![&host.tensor, &host.module, &host.optimizer].iter().any(|class| is_a(object, class)) {
        let kind = object.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "obj must be a tensor, module or optimizer, not {kind}"
        )));
    }
    if release::is_released(object) {
        return Err(release::released_error(object.py(), address(object)));
    }
    match registry::ownership_of(object.py(), address(object)) {
        None => Ok(Payload::value(Title::new(object, ownership), close_value)),
        Some(Ownership { line, is_shared: false }) => Err(OwnershipError::new_err(format!(
            "the handle made at {line} already owns this object. Use its transfer() to pass it on."
        ))),
        Some(Ownership { line, is_shared: true }) => Err(OwnershipError::new_err(format!(
            "a Shared handle has owned this object since {line}. Use that handle's borrow(). \
             Once it is replaced or closed, the object closes with its last borrow."
        ))),
    }
}

pub fn hold_pointer(
    handle: &Bound<'_, Handle>,
    address: Py<PyAny>,
    free: Py<PyAny>,
    bytes: usize,
    label: String,
) -> PyResult<()> {
    match payer::with_payer(|payer| Charge::new(payer, bytes)) {
        Ok(charge) => Handle::open(handle, Payload::pointer(address, free, charge), label),
        Err(refused) => {
            let mut message = Payers::explain(refused);
            if let Refusal::OverLimit(over) = refused {
                message += &refusal::largest_lines(handle.py(), over.account, over.device);
            }
            // The caller may have no other copy of the address.
            free.call1(handle.py(), (address,))?;
            Err(OutOfMemoryError::new_err(format!("{message}\nThe {label} was freed.")))
        }
    }
}
