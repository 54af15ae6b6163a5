//! What only the Rust API uses.

#[cfg(feature = "interop")]
pub mod interop;
pub mod operator;

use crate::tensor::Native;

impl<'a> From<&'a tch::Tensor> for Native<'a> {
    fn from(tensor: &'a tch::Tensor) -> Self {
        // SAFETY: a `tch::Tensor` owns a heap `at::Tensor`.
        unsafe { Self::new(tensor.as_ptr().cast()) }
    }
}

impl Native<'_> {
    /// A new handle on the same `TensorImpl`.
    pub fn share(self) -> tch::Tensor {
        // SAFETY: the pointer is to a live tensor, and is only borrowed.
        unsafe { tch::Tensor::clone_from_ptr(self.0.as_ptr().cast()) }
    }
}
