//! What only the Python extension uses.

/// Declares a type that owns one of the shim's objects, and names the function that deletes it.
macro_rules! handle {
    ($visibility:vis struct $name:ident, deleted by $delete:ident) => {
        #[repr(transparent)]
        $visibility struct $name(std::ptr::NonNull<std::ffi::c_void>);

        impl Drop for $name {
            fn drop(&mut self) {
                // SAFETY: we own the object, and this is its last use.
                unsafe { $delete(self.0) }
            }
        }
    };
}

mod adapter;
pub mod autograd_state;
pub mod graph;
pub mod object;
pub mod observer;
pub mod operands;
pub mod passes;
pub mod spill;
pub mod weak_storage;

pub use adapter::{LoadError, load};
