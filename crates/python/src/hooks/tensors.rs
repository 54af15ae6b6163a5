//! Hears of every tensor object as it comes and goes.

use pyo3::prelude::*;

use crate::arenas::{BIRTHS, record_birth, recorder};
use crate::cpython::{self, OnAllocation, OnDeath, address};
use crate::host::{ArenaError, host};
use crate::profile::roles;

pub(super) fn install(py: Python<'_>) -> PyResult<()> {
    if cpython::hook_lifecycle::<Tensors>(host(py).tensor.bind(py))? {
        return Ok(());
    }
    Err(ArenaError::new_err("torch's tensor classes are not as expected"))
}

struct Tensors;

impl OnAllocation for Tensors {
    #[inline]
    fn before(py: Python<'_>) {
        if roles::are_wanted() {
            roles::before_a_birth(py);
        }
    }

    #[inline]
    fn allocated(tensor: &Bound<'_, PyAny>) {
        if roles::are_wanted() {
            roles::tensor_is_born(tensor);
        }
        // SAFETY: `dying` removes the record.
        if unsafe { record_birth(tensor.py(), address(tensor), false) } {
            recorder::request_census();
        }
    }
}

impl OnDeath for Tensors {
    #[inline]
    fn dying(py: Python<'_>, address: usize) {
        BIRTHS.write(py).remove(address);
        if roles::are_wanted() {
            // SAFETY: the hook runs before the object is emptied.
            unsafe { roles::tensor_is_dying(py, address) };
        }
    }
}
