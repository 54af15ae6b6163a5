//! The dense tensors in which a sparse one keeps its indices and values.

use std::mem::MaybeUninit;
use std::ptr;

use super::tensor::Native;

shim! {
    fn ta_sparse_parts(tensor: Native<'_>, parts: *mut Parts) -> bool;
    fn ta_sparse_parts_drop(parts: *mut Parts);
}

/// Mirrors `SparseParts` in sparse.cpp. It owns a handle on each.
#[repr(C)]
pub(crate) struct Parts {
    tensors: [*const (); 3],
    count: usize,
}

assert_layout!(Parts, 32, tensors: 0, count: 24);

impl Parts {
    /// `None` unless the tensor is sparse.
    ///
    /// # Safety
    /// No other thread may be changing the tensor, since that replaces its parts.
    pub(crate) unsafe fn of(tensor: Native<'_>) -> Option<Self> {
        let mut parts = MaybeUninit::uninit();
        // SAFETY: the shim says whether it has made them, and a handle is a pointer that may move.
        unsafe { ta_sparse_parts(tensor, parts.as_mut_ptr()).then(|| parts.assume_init()) }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Native<'_>> {
        // SAFETY: each is an `at::Tensor`, which lives as long as this does.
        self.tensors[..self.count].iter().map(|it| unsafe { Native::new(ptr::from_ref(it).cast()) })
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        // SAFETY: the shim made them, and this is their last use.
        unsafe { ta_sparse_parts_drop(self) }
    }
}
