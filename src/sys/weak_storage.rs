//! Weak references to storages.

use std::ffi::c_void;
use std::ptr::NonNull;

use super::tensor::Native;

shim! {
    fn ta_storage_downgrade(tensor: Native<'_>) -> Option<NonNull<c_void>>;
    fn ta_weak_storage_drop(storage: NonNull<c_void>);
}

/// While it lives, no other storage gets this one's id. The bytes are freed as usual.
pub(crate) struct WeakStorage(NonNull<c_void>);

// SAFETY: libtorch counts weak references atomically, and the handle gives access to nothing.
unsafe impl Send for WeakStorage {}
// SAFETY: as above.
unsafe impl Sync for WeakStorage {}

impl WeakStorage {
    pub(crate) fn of(tensor: Native<'_>) -> Option<Self> {
        // SAFETY: the tensor is alive.
        unsafe { ta_storage_downgrade(tensor) }.map(Self)
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        // SAFETY: we own the reference, and this is its last use.
        unsafe { ta_weak_storage_drop(self.0) }
    }
}
