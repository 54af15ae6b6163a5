//! The handles that are open and the objects that are owned, all held weakly.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use torcharena_core::leaks::Line;

use crate::cpython::{Gil, address, revive};
use crate::host;

struct Registry {
    by_serial: BTreeMap<u64, usize>,
    by_value: FxHashMap<usize, Ownership>,
    /// Those of the owned objects that are not tensors.
    containers: FxHashSet<usize>,
    serial: u64,
}

// SAFETY: lines are copied and dropped only under the GIL.
static OPEN: Gil<Registry> = unsafe {
    Gil::with_counts(Registry {
        by_serial: BTreeMap::new(),
        by_value: FxHashMap::with_hasher(FxBuildHasher),
        containers: FxHashSet::with_hasher(FxBuildHasher),
        serial: 0,
    })
};

/// Lists a handle, and returns its serial number.
///
/// # Safety
/// [`remove`] must be called before the handle is freed.
pub(super) unsafe fn add(handle: &Bound<'_, PyAny>) -> u64 {
    let open = &mut *OPEN.write(handle.py());
    open.serial += 1;
    open.by_serial.insert(open.serial, address(handle));
    open.serial
}

pub(super) fn remove(py: Python<'_>, serial: u64) {
    OPEN.write(py).by_serial.remove(&serial);
}

/// How an object came to be owned.
#[derive(Clone)]
pub(super) struct Ownership {
    pub(super) line: Line,
    pub(super) is_shared: bool,
}

/// Lists an object as owned for as long as it lives, which for a borrowed one may be longer than
/// its handle is open.
pub(super) struct Title(Py<PyAny>);

impl Title {
    pub(super) fn new(object: &Bound<'_, PyAny>, ownership: Ownership) -> Self {
        let open = &mut *OPEN.write(object.py());
        open.by_value.insert(address(object), ownership);
        open.containers.extend(host::native(object).is_none().then(|| address(object)));
        Self(object.clone().unbind())
    }

    pub(super) fn object(&self) -> &Py<PyAny> {
        &self.0
    }
}

impl Drop for Title {
    fn drop(&mut self) {
        // Where this fails, the object is not let go of either.
        Python::try_attach(|py| {
            let (mut open, address) = (OPEN.write(py), address(self.0.bind(py)));
            open.by_value.remove(&address);
            open.containers.remove(&address);
        });
    }
}

/// Oldest first.
pub(super) fn handles(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    // SAFETY: a handle is removed before it is freed.
    OPEN.read(py).by_serial.values().filter_map(|&it| unsafe { revive(py, it) }).collect()
}

/// Every module and optimizer that a handle owns.
pub(super) fn owned_containers(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    // SAFETY: a title keeps its object alive until it is removed.
    OPEN.read(py).containers.iter().filter_map(|&it| unsafe { revive(py, it) }).collect()
}

pub(super) fn container_count(py: Python<'_>) -> usize {
    OPEN.read(py).containers.len()
}

pub(super) fn ownership_of(py: Python<'_>, address: usize) -> Option<Ownership> {
    OPEN.read(py).by_value.get(&address).cloned()
}
