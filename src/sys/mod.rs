//! All that depends on libtorch: the C++ shim, and thin Rust wrappers around its functions.
//!
//! Torch's memory layouts and reference rules are known here and nowhere else. It may use `pool`
//! and `budget`, and holds no policy. The Rust API links the shim; the extension loads it at import,
//! from the adapter that was compiled for the running torch.

/// Declares functions of the shim. In the extension it also makes `bind`, which looks them up.
macro_rules! shim {
    ($($(#[$only:meta])? fn $name:ident($($argument:ident: $kind:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        #[cfg(not(extension))]
        unsafe extern "C" {
            $($(#[$only])? fn $name($($argument: $kind),*) $(-> $result)?;)*
        }

        #[cfg(extension)]
        struct Functions {
            $($(#[$only])? $name: unsafe extern "C" fn($($kind),*) $(-> $result)?,)*
        }

        #[cfg(extension)]
        static FUNCTIONS: std::sync::OnceLock<Functions> = std::sync::OnceLock::new();

        #[cfg(extension)]
        pub(super) fn bind(adapter: &crate::os::library::Library) -> Result<(), String> {
            // SAFETY: the adapter defines each function with the signature that is declared for it.
            let functions = unsafe {
                Functions { $($(#[$only])? $name: adapter.function(stringify!($name))?,)* }
            };
            FUNCTIONS.set(functions).map_err(|_| "an adapter is loaded already".into())
        }

        $(
            #[cfg(extension)]
            $(#[$only])?
            #[inline]
            unsafe fn $name($($argument: $kind),*) $(-> $result)? {
                let functions = FUNCTIONS.get().expect("importing torcharena loads the adapter");
                // SAFETY: passed on from the caller.
                unsafe { (functions.$name)($($argument),*) }
            }
        )*
    };
}

/// Asserts a mirrored struct's size and offsets. Its twin in C or C++ asserts the same numbers.
macro_rules! assert_layout {
    ($kind:ty, $size:literal, $($field:ident: $offset:literal),*) => {
        const _: () = {
            assert!(size_of::<$kind>() == $size);
            $(assert!(std::mem::offset_of!($kind, $field) == $offset);)*
        };
    };
}
#[cfg(extension)]
pub(crate) use assert_layout;

#[cfg(extension)]
pub(crate) mod adapter;
pub(crate) mod allocator;
#[cfg(extension)]
pub(crate) mod autograd_state;
pub(crate) mod cuda;
#[cfg(extension)]
pub(crate) mod graph;
#[cfg(all(not(extension), feature = "interop"))]
pub(crate) mod interop;
pub(crate) mod loan;
mod message;
#[cfg(extension)]
pub(crate) mod object;
#[cfg(extension)]
pub(crate) mod observer;
#[cfg(extension)]
pub(crate) mod operands;
#[cfg(not(extension))]
pub(crate) mod operator;
mod router;
#[cfg(extension)]
pub(crate) mod spill;
#[cfg(extension)]
pub(crate) mod storages;
pub(crate) mod tensor;
#[cfg(extension)]
pub(crate) mod weak_storage;

pub(crate) use message::Thrown;
