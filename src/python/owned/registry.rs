//! The handles that are open, held weakly.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::leaks::Line;
use crate::python::cpython::{AnyThreadWithGil, Gil, address, revive};
use crate::python::host;

struct Registry {
    by_serial: BTreeMap<u64, usize>,
    /// For each owned object, the line that made its handle.
    by_value: FxHashMap<usize, Line>,
    /// Those of the owned objects that are not tensors.
    containers: FxHashSet<usize>,
    serial: u64,
}

// SAFETY: lines are copied and dropped only under the GIL.
unsafe impl AnyThreadWithGil for Registry {}

static OPEN: Gil<Registry> = Gil::new(Registry {
    by_serial: BTreeMap::new(),
    by_value: FxHashMap::with_hasher(FxBuildHasher),
    containers: FxHashSet::with_hasher(FxBuildHasher),
    serial: 0,
});

/// Lists a handle with the value that it owns, and returns its serial number.
///
/// # Safety
/// [`remove`] must be called before the handle is freed, or lets go of the value.
pub(super) unsafe fn add(
    handle: &Bound<'_, PyAny>,
    value: Option<&Bound<'_, PyAny>>,
    line: &Line,
) -> u64 {
    let open = &mut *OPEN.write(handle.py());
    open.serial += 1;
    open.by_serial.insert(open.serial, address(handle));
    open.by_value.extend(value.map(|value| (address(value), line.clone())));
    open.containers.extend(value.filter(|it| host::native(it).is_none()).map(address));
    open.serial
}

pub(super) fn remove(py: Python<'_>, serial: u64, value: Option<usize>) {
    let mut open = OPEN.write(py);
    if let (Some(_), Some(value)) = (open.by_serial.remove(&serial), value) {
        open.by_value.remove(&value);
        open.containers.remove(&value);
    }
}

/// Oldest first.
pub(super) fn handles(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    // SAFETY: a handle is removed before it is freed.
    OPEN.read(py).by_serial.values().filter_map(|&it| unsafe { revive(py, it) }).collect()
}

/// Every module and optimizer that a handle owns.
pub(super) fn owned_containers(py: Python<'_>) -> Vec<Bound<'_, PyAny>> {
    // SAFETY: a handle keeps its value alive until it is removed.
    OPEN.read(py).containers.iter().filter_map(|&it| unsafe { revive(py, it) }).collect()
}

/// Where the handle that owns the object at `address` was made.
pub(super) fn owner_line(py: Python<'_>, address: usize) -> Option<Line> {
    OPEN.read(py).by_value.get(&address).cloned()
}
