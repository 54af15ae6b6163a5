//! What other open handles own, which a release must leave alone.

use pyo3::prelude::*;
use rustc_hash::FxHashSet;

use super::registry;
use crate::cpython::address;
use crate::reach::{Reach, search_all};

/// Holds until a handle, or what one owns, is next changed.
#[derive(Default)]
pub struct OwnedByHandles(FxHashSet<usize>);

impl OwnedByHandles {
    /// Searches every owned module and optimizer afresh, since they may have changed.
    pub fn find(py: Python<'_>) -> Self {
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

    /// How much work finding them was.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub fn includes(&self, py: Python<'_>, address: usize) -> bool {
        self.0.contains(&address) || registry::ownership_of(py, address).is_some()
    }
}
