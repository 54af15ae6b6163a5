//! The parts of torcharena that need neither libtorch nor Python.
//!
//! It is internal to the `torcharena` crate and the Python package, and changes with any release.

#![expect(clippy::new_without_default, reason = "they are guards, or made in statics")]

// The tables of imports that we patch, and the calling convention of our wrappers, are x86-64's.
#[cfg(not(all(target_os = "linux", target_env = "gnu", target_arch = "x86_64")))]
compile_error!("torcharena supports only Linux with glibc, on x86-64");

pub mod budget;
pub mod leaks;
pub mod os;
pub mod pager;
pub mod pool;
pub mod profile;
pub mod scope;
pub mod spill;
pub mod thresholds;
