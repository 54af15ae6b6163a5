//! Sees every tensor come and go, and every allocation. Installed when the first arena opens.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use super::births::{BIRTHS, record_birth};
use super::profile::roles;
use super::{backward, current, loans, recorder, refusal, resize};
use crate::budget::{AccountId, Device, Payer, Refusal};
use crate::python::cpython::{self, OnAllocation, OnDeath, address};
use crate::python::host::{ArenaError, host};
use crate::sys::allocator::{self, Router};
use crate::sys::storages;

static INSTALLED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn install(py: Python<'_>) -> PyResult<()> {
    if are_installed() { Ok(()) } else { install_once(py) }
}

pub(crate) fn are_installed() -> bool {
    INSTALLED.load(Relaxed)
}

#[cold]
fn install_once(py: Python<'_>) -> PyResult<()> {
    if !cpython::hook_lifecycle::<Hooks>(host(py).tensor.bind(py))? {
        return Err(ArenaError::new_err("torch's tensor classes are not as expected"));
    }
    resize::undo_on_failure(py)?;
    backward::lend_to_passes(py)?;
    storages::use_installed_allocator().map_err(ArenaError::new_err)?;
    allocator::install::<Hooks>();
    INSTALLED.store(true, Relaxed);
    Ok(())
}

pub(crate) struct Hooks;

impl OnAllocation for Hooks {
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

impl OnDeath for Hooks {
    #[inline]
    fn dying(py: Python<'_>, address: usize) {
        BIRTHS.write(py).remove(address);
        if roles::are_wanted() {
            // SAFETY: the hook runs before the object is emptied.
            unsafe { roles::tensor_is_dying(py, address) };
        }
    }
}

impl Router for Hooks {
    #[inline]
    fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R {
        current::with_payer(work)
    }

    fn explain(payer: Payer<'_>, refusal: Refusal) -> String {
        let shared = refusal.account().and_then(|account| payer.shared_budget(account));
        let name = shared.and_then(|budget| budget.description.clone());
        let name = name.or_else(|| loans::describe(refusal.account()?));
        name.map_or_else(|| refusal::heading(refusal), |name| refusal.describe(&name))
    }

    fn elaborate(account: AccountId, device: Device) -> Option<String> {
        cpython::if_gil_is_held(|py| refusal::largest_lines(py, account, device))
    }
}
