//! Weak references to storages.

use std::ffi::c_void;
use std::ptr::NonNull;

use crate::tensor::Facts;

shim! {
    fn ta_storage_downgrade(storage: NonNull<c_void>, is_harmless: bool) -> NonNull<c_void>;
    fn ta_weak_storage_drop(storage: NonNull<c_void>, is_harmless: bool);
    fn ta_weak_storage_is_alive(storage: NonNull<c_void>) -> bool;
    fn ta_storage_is_weakly_held(storage: NonNull<c_void>) -> bool;
    fn ta_storage_python_object(storage: NonNull<c_void>) -> usize;
}

/// While it lives, no other storage gets this one's id. The bytes are freed as usual.
pub struct WeakStorage {
    storage: NonNull<c_void>,
    is_harmless: bool,
}

// SAFETY: libtorch counts weak references atomically, and the handle gives access to nothing.
unsafe impl Send for WeakStorage {}
// SAFETY: as above.
unsafe impl Sync for WeakStorage {}

impl WeakStorage {
    pub fn of(facts: &Facts) -> Option<Self> {
        Self::new(facts, true)
    }

    /// While this one lives, the storage [`is_weakly_held`], and does not spill.
    pub fn for_an_address(facts: &Facts) -> Option<Self> {
        Self::new(facts, false)
    }

    fn new(facts: &Facts, is_harmless: bool) -> Option<Self> {
        // SAFETY: the facts borrow what holds the storage.
        let storage = unsafe { ta_storage_downgrade(storage_of(facts)?, is_harmless) };
        Some(Self { storage, is_harmless })
    }

    pub fn is_alive(&self) -> bool {
        // SAFETY: we own the reference.
        unsafe { ta_weak_storage_is_alive(self.storage) }
    }
}

impl Drop for WeakStorage {
    fn drop(&mut self) {
        // SAFETY: we own the reference, and this is its last use.
        unsafe { ta_weak_storage_drop(self.storage, self.is_harmless) }
    }
}

/// Whether native code has a weak reference to the storage, other than a harmless one of ours.
#[inline]
pub fn is_weakly_held(facts: &Facts) -> bool {
    // SAFETY: the facts borrow what holds the storage.
    storage_of(facts).is_some_and(|storage| unsafe { ta_storage_is_weakly_held(storage) })
}

/// The address of the storage's Python object, if it has one.
#[inline]
pub fn python_object(facts: &Facts) -> Option<usize> {
    // SAFETY: as above.
    Some(unsafe { ta_storage_python_object(storage_of(facts)?) }).filter(|&address| address != 0)
}

fn storage_of(facts: &Facts) -> Option<NonNull<c_void>> {
    NonNull::new(facts.storage as *mut c_void)
}
