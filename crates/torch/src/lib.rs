//! All that depends on libtorch: the C++ shim, and thin Rust wrappers around its functions.
//!
//! Torch's memory layouts and reference rules are known here and nowhere else, and it holds no
//! policy. The Rust API links the shim. The extension loads it at import, from the adapter that was
//! compiled for the running torch. The crate is internal to those two, and changes with any
//! release.
//!
//! A struct that crosses the boundary names its twin, and `tests/mirrors.rs` compares the two.

#![cfg_attr(feature = "loaded", expect(clippy::new_without_default, reason = "they are guards"))]

/// Declares functions of the shim.
#[cfg(feature = "linked")]
macro_rules! shim {
    ($($functions:tt)*) => {
        #[allow(improper_ctypes, reason = "the shim only hands Rust's own types back")]
        unsafe extern "C" { $($functions)* }

        #[cfg(feature = "loaded")]
        #[allow(dead_code, reason = "only the extension's modules are bound")]
        pub(crate) fn bind(_adapter: &libloading::os::unix::Library) -> Result<(), crate::LoadError> {
            Err(crate::LoadError::Linked)
        }
    };
}

/// Declares functions of the shim, and makes `bind`, which looks them up in an adapter.
#[cfg(not(feature = "linked"))]
macro_rules! shim {
    ($(fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($kind),*) $(-> $result)?,)*
        }

        static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        #[cfg(feature = "loaded")]
        pub(crate) fn bind(adapter: &libloading::os::unix::Library) -> Result<(), crate::LoadError> {
            // SAFETY: the adapter defines each function with the signature that is declared for it.
            let functions = unsafe { Functions { $($name: *adapter.get(stringify!($name).as_bytes())?,)* } };
            FUNCTIONS.set(functions).map_err(|_| crate::LoadError::Twice)
        }

        $(
            #[inline]
            unsafe fn $name($($argument: $kind),*) $(-> $result)? {
                let functions = FUNCTIONS.get().expect("importing torcharena loads the adapter");
                // SAFETY: passed on from the caller.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

pub mod allocator;
pub mod card;
pub mod cuda;
#[cfg(feature = "linked")]
mod linked;
#[cfg(feature = "loaded")]
mod loaded;
pub mod loan;
mod message;
pub mod paging;
mod patch;
mod router;
pub mod tensor;

#[cfg(feature = "linked")]
pub use linked::*;
#[cfg(feature = "loaded")]
pub use loaded::*;
pub use message::Thrown;
