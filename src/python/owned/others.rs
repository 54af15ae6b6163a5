//! What other open handles own, which a release must leave alone.

use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::registry;
use crate::python::cpython::{address, can_refer, each_referent, reference_count};
use crate::python::host;
use crate::python::reach::{Reach, search_all};

/// Holds until a handle, or what one owns, is next changed.
#[derive(Default)]
pub(crate) struct OwnedByHandles(FxHashSet<usize>);

impl OwnedByHandles {
    /// Searches every owned module and optimizer afresh, since they may have changed.
    pub(crate) fn find(py: Python<'_>) -> Self {
        let found = search_all(py, registry::owned_containers(py), Reach::Strict);
        Self(found.tensors.iter().chain(&found.modules).map(address).collect())
    }

    /// Adds what shared values call without owning it, as a wrapper of the model before them does.
    pub(super) fn and_callees(mut self, py: Python<'_>) -> Self {
        let mut shared = registry::owned_containers(py);
        shared.retain(|it| registry::ownership_of(py, address(it)).is_some_and(|it| it.is_shared));
        let found = search_all(py, shared, Reach::Callees);
        self.0.extend(found.tensors.iter().chain(&found.modules).map(address));
        self
    }

    pub(crate) fn includes(&self, py: Python<'_>, address: usize) -> bool {
        self.0.contains(&address) || registry::ownership_of(py, address).is_some()
    }
}

/// Whether nothing outside `root` refers to a part of it, so that no other handle or optimizer can
/// share one. This spares each of many small handles a search of all the others.
///
/// `root` must have just one reference that the caller knows of.
pub(super) fn is_self_contained(root: &Bound<'_, PyAny>) -> bool {
    if reference_count(root) != 1 {
        return false;
    }
    // By object: how many of its references have yet to be found inside `root`.
    let mut missing = FxHashMap::<usize, usize>::default();
    let mut work = vec![root.clone()];
    while let Some(object) = work.pop() {
        // A gradient, a view or a graph would be a way in that no reference count shows.
        if host::facts(&object).is_some_and(|it| it.other_users() > 0 || it.grad.is_some()) {
            return false;
        }
        each_referent(&object, |part| {
            if can_refer(part) && !is_common(part) {
                let left = missing.entry(address(part)).or_insert_with(|| reference_count(part));
                *left = left.wrapping_sub(1);
                work.extend((*left == 0).then(|| part.clone()));
            }
        });
    }
    missing.values().all(|&left| left == 0)
}

/// Classes and constant tuples are shared by design, and no search finds a tensor in them.
fn is_common(object: &Bound<'_, PyAny>) -> bool {
    let is_flat = |tuple: &Bound<'_, PyTuple>| !tuple.as_slice().iter().any(can_refer);
    object.is_instance_of::<PyType>() || object.cast_exact::<PyTuple>().is_ok_and(is_flat)
}
