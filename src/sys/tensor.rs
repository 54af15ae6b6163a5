//! What libtorch knows of a tensor, read without dispatching.

use std::ffi::{c_char, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;

#[cfg(extension)]
use crate::budget::Device;
use crate::budget::{Charge, by_address};
use crate::pool;

shim! {
    fn ta_tensor_facts(tensor: Native<'_>, facts: *mut Facts<'_>) -> *const c_char;
    #[cfg(not(extension))]
    fn ta_is_grad_enabled() -> bool;
    #[cfg(extension)]
    fn ta_geometry_of(tensor: Native<'_>) -> Option<NonNull<c_void>>;
    #[cfg(extension)]
    fn ta_geometry_restore(geometry: NonNull<c_void>, tensor: Option<Native<'_>>);
    #[cfg(extension)]
    fn ta_dtype_name(dtype: i32, length: *mut usize) -> *const u8;
}

/// A borrowed `at::Tensor`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Native<'a>(NonNull<c_void>, PhantomData<&'a ()>);

/// Mirrors `Facts` in tensor.cpp. All zeros for an undefined tensor.
#[repr(C)]
pub(crate) struct Facts<'a> {
    /// Handles on the `TensorImpl`.
    users: usize,
    /// Identifies the storage; 0 if there is none.
    pub(crate) storage: usize,
    pub(crate) storage_users: usize,
    pub(crate) storage_bytes: usize,
    /// The pool's block, an address on a GPU, or 0.
    block: usize,
    pub(crate) base: Option<Native<'a>>,
    /// A backward pass on another thread may be replacing it.
    pub(crate) grad: Option<Native<'a>>,
    python_object: usize,
    sizes: *const i64,
    rank: usize,
    element_bytes: usize,
    pub(crate) dtype: i32,
    resizable: bool,
    pub(crate) requires_grad: bool,
    pub(crate) is_on_cpu: bool,
    /// The storage's CUDA device, counted from 1.
    gpu: u8,
    /// Identifies the `TensorImpl`.
    pub(crate) id: usize,
    node: usize,
}

assert_layout!(
    Facts, 112, users: 0, storage: 8, storage_users: 16, storage_bytes: 24, block: 32, base: 40,
    grad: 48, python_object: 56, sizes: 64, rank: 72, element_bytes: 80, dtype: 88, resizable: 92,
    requires_grad: 93, is_on_cpu: 94, gpu: 95, id: 96, node: 104
);

#[cfg(not(extension))]
impl<'a> From<&'a tch::Tensor> for Native<'a> {
    fn from(tensor: &'a tch::Tensor) -> Self {
        // SAFETY: a `tch::Tensor` owns a heap `at::Tensor`.
        unsafe { Self::new(tensor.as_ptr().cast()) }
    }
}

impl<'a> Native<'a> {
    /// # Safety
    /// `tensor` must point to an `at::Tensor` that outlives `'a`.
    pub(crate) unsafe fn new(tensor: *const c_void) -> Self {
        // SAFETY: promised by the caller.
        Self(unsafe { NonNull::new_unchecked(tensor.cast_mut()) }, PhantomData)
    }

    /// A new handle on the same `TensorImpl`.
    #[cfg(not(extension))]
    pub(crate) fn share(self) -> tch::Tensor {
        // SAFETY: the pointer is to a live tensor, and is only borrowed.
        unsafe { tch::Tensor::clone_from_ptr(self.0.as_ptr().cast()) }
    }

    /// The facts hold until the tensor is next changed. What cannot be read stays zero.
    pub(crate) fn facts(self) -> Facts<'a> {
        // SAFETY: zero is valid for every field, and the shim only writes to them.
        unsafe {
            let mut facts = std::mem::zeroed();
            ta_tensor_facts(self, &mut facts);
            facts
        }
    }
}

impl Facts<'_> {
    /// `None` where the shape is ragged or symbolic.
    pub(crate) fn shape(&self) -> Option<&[i64]> {
        // SAFETY: the shim gave the tensor's own array and its length.
        (!self.sizes.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(self.sizes, self.rank) })
    }

    /// The id of its `grad_fn`, unless it is a leaf.
    pub(crate) fn node(&self) -> Option<usize> {
        Some(self.node).filter(|&id| id != 0)
    }

    /// How many other native handles there are on the tensor: views, graphs, running calls.
    pub(crate) fn other_users(&self) -> usize {
        self.users.saturating_sub(1)
    }

    /// `None` on a kind of device whose memory is not counted.
    #[cfg(extension)]
    pub(crate) fn device(&self) -> Option<Device> {
        match usize::from(self.gpu).checked_sub(1) {
            Some(index) => Device::cuda(index),
            None => self.is_on_cpu.then_some(Device::CPU),
        }
    }

    pub(crate) fn is_storage_unshared(&self) -> bool {
        self.storage_users == 1
    }

    /// Runs `work` on what the storage is charged to, if anything. It may be under a lock.
    pub(crate) fn with_charge<R>(&self, work: impl FnOnce(&Charge) -> R) -> Option<R> {
        match (self.block, self.gpu) {
            (0, _) => None,
            // SAFETY: the tensor keeps the block alive.
            (block, 0) => unsafe { pool::with_charge(block, work) },
            (address, _) => by_address::with_charge(address, work),
        }
    }
}

#[cfg(extension)]
impl Facts<'_> {
    /// The references to a Python object that this many other native users account for.
    /// Together they hold one.
    pub(crate) fn references_held_by(other_users: usize) -> usize {
        other_users.min(1)
    }

    /// The address of the tensor's Python object, if it has one.
    pub(crate) fn python_object(&self) -> Option<usize> {
        Some(self.python_object).filter(|&address| address != 0)
    }

    /// The size of a storage that no account has counted, if this tensor alone holds it.
    pub(crate) fn unpooled_bytes(&self) -> usize {
        if self.is_storage_unshared() && self.with_charge(|_| ()).is_none() {
            self.storage_bytes
        } else {
            0
        }
    }

    /// The bytes of its elements, which for a view may be far fewer than its storage's.
    pub(crate) fn logical_bytes(&self) -> usize {
        let count =
            |shape: &[i64]| shape.iter().fold(1, |n: usize, &size| n.saturating_mul(size as usize));
        self.shape().map_or(usize::MAX, count).saturating_mul(self.element_bytes)
    }

    /// `.numpy()` leaves no other trace than to make the storage fixed in size.
    pub(crate) fn may_back_an_array(&self) -> bool {
        self.storage_bytes > 0 && !self.resizable && !self.requires_grad
    }
}

/// A copy of a tensor's sizes, strides and offset. It leaks unless it is consumed.
#[cfg(extension)]
#[derive(Clone, Copy)]
pub(crate) struct Geometry(NonNull<c_void>);

#[cfg(extension)]
impl Geometry {
    pub(crate) fn of(tensor: Native<'_>) -> Option<Self> {
        // SAFETY: the tensor is alive.
        unsafe { ta_geometry_of(tensor) }.map(Self)
    }

    /// Frees the copy, after restoring it if a tensor is given.
    ///
    /// # Safety
    /// Call it once, and with no other tensor than the one that the copy is of.
    pub(crate) unsafe fn consume(self, restore: Option<Native<'_>>) {
        // SAFETY: promised by the caller.
        unsafe { ta_geometry_restore(self.0, restore) }
    }
}

#[cfg(not(extension))]
pub(crate) fn is_grad_enabled() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ta_is_grad_enabled() }
}

#[cfg(extension)]
pub(crate) fn dtype_name(dtype: i32) -> String {
    let mut length = 0;
    // SAFETY: the shim returns this many bytes, which last until its next call.
    let name = unsafe {
        let start = ta_dtype_name(dtype, &mut length);
        std::slice::from_raw_parts(start, length)
    };
    String::from_utf8_lossy(name).into_owned()
}
