//! What libtorch knows of a tensor, read without dispatching.

use std::ffi::{CStr, c_char, c_void};
use std::marker::PhantomData;
use std::ptr::NonNull;

use torcharena_core::budget::{Charge, Device, by_address};
use torcharena_core::{pager, pool};

shim! {
    fn ta_tensor_facts(tensor: Native<'_>) -> Facts<'_>;
    fn ta_is_grad_enabled() -> bool;
    fn ta_dtype_name(dtype: i32) -> *const c_char;
}

/// A borrowed `at::Tensor`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Native<'a>(pub(crate) NonNull<c_void>, PhantomData<&'a ()>);

/// Mirrors `Facts` in tensor.cpp. All zeros for an undefined tensor.
#[repr(C)]
pub struct Facts<'a> {
    /// Handles on the `TensorImpl`.
    users: usize,
    /// Identifies the storage; 0 if there is none.
    pub storage: usize,
    pub storage_users: usize,
    pub storage_bytes: usize,
    /// The pool's or the pager's block, an address on a GPU, or 0.
    block: usize,
    pub base: Option<Native<'a>>,
    /// A backward pass on another thread may be replacing it.
    pub grad: Option<Native<'a>>,
    python_object: usize,
    sizes: *const i64,
    rank: usize,
    element_bytes: usize,
    pub dtype: i32,
    resizable: bool,
    pub requires_grad: bool,
    pub is_on_cpu: bool,
    /// The storage's CUDA device, counted from 1.
    gpu: u8,
    /// Identifies the `TensorImpl`.
    pub id: usize,
    node: usize,
    /// The address of the storage's bytes.
    pub data: usize,
}

impl<'a> Native<'a> {
    /// # Safety
    /// `tensor` must point to an `at::Tensor` that outlives `'a`.
    pub unsafe fn new(tensor: *const c_void) -> Self {
        // SAFETY: promised by the caller.
        Self(unsafe { NonNull::new_unchecked(tensor.cast_mut()) }, PhantomData)
    }

    /// The facts hold until the tensor is next changed. What cannot be read stays zero.
    pub fn facts(self) -> Facts<'a> {
        // SAFETY: the tensor is alive.
        unsafe { ta_tensor_facts(self) }
    }
}

impl Facts<'_> {
    /// `None` where the shape is ragged or symbolic.
    pub fn shape(&self) -> Option<&[i64]> {
        // SAFETY: the shim gave the tensor's own array and its length.
        (!self.sizes.is_null())
            .then(|| unsafe { std::slice::from_raw_parts(self.sizes, self.rank) })
    }

    pub fn is_float32(&self) -> bool {
        const FLOAT: i32 = 6;
        self.dtype == FLOAT
    }

    /// The id of its `grad_fn`, unless it is a leaf.
    pub fn node(&self) -> Option<usize> {
        Some(self.node).filter(|&id| id != 0)
    }

    /// How many other native handles there are on the tensor: views, graphs, running calls.
    pub fn other_users(&self) -> usize {
        self.users.saturating_sub(1)
    }

    /// `None` on a kind of device whose memory is not counted.
    pub fn device(&self) -> Option<Device> {
        match usize::from(self.gpu).checked_sub(1) {
            Some(index) => Device::cuda(index),
            None => self.is_on_cpu.then_some(Device::CPU),
        }
    }

    pub fn is_storage_unshared(&self) -> bool {
        self.storage_users == 1
    }

    /// Runs `work` on what the storage is charged to, if anything. It may be under a lock.
    pub fn with_charge<R>(&self, work: impl FnOnce(&Charge) -> R) -> Option<R> {
        match (self.block, self.gpu) {
            (0, _) => None,
            // SAFETY: the tensor keeps the block alive.
            (block, 0) => unsafe {
                pager::with_charge(block, work)
                    .unwrap_or_else(|work| pool::with_charge(block, work))
            },
            (address, _) => by_address::with_charge(address, work),
        }
    }

    /// The references to a Python object that this many other native users account for.
    /// Together they hold one.
    pub fn references_held_by(other_users: usize) -> usize {
        other_users.min(1)
    }

    /// The address of the tensor's Python object, if it has one.
    pub fn python_object(&self) -> Option<usize> {
        Some(self.python_object).filter(|&address| address != 0)
    }

    /// The size of a storage that no account has counted, if this tensor alone holds it.
    pub fn unpooled_bytes(&self) -> usize {
        if self.is_storage_unshared() && self.with_charge(|_| ()).is_none() {
            self.storage_bytes
        } else {
            0
        }
    }

    /// The bytes of its elements, which for a view may be far fewer than its storage's.
    pub fn logical_bytes(&self) -> usize {
        let count =
            |shape: &[i64]| shape.iter().fold(1, |n: usize, &size| n.saturating_mul(size as usize));
        self.shape().map_or(usize::MAX, count).saturating_mul(self.element_bytes)
    }

    /// `.numpy()` leaves no other trace than to make the storage fixed in size.
    pub fn may_back_an_array(&self) -> bool {
        self.storage_bytes > 0 && !self.resizable && !self.requires_grad
    }
}

pub fn is_grad_enabled() -> bool {
    // SAFETY: it has no preconditions.
    unsafe { ta_is_grad_enabled() }
}

pub fn dtype_name(dtype: i32) -> String {
    // SAFETY: the shim returns a C string, which lasts until its next call.
    unsafe { CStr::from_ptr(ta_dtype_name(dtype)) }.to_string_lossy().into_owned()
}
