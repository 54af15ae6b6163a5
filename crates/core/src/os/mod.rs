//! Every system call that the crate makes. Linux is the supported platform.
//!
//! It uses no other folder.

pub mod allowance;
pub(crate) mod bell;
pub(crate) mod file;
pub mod gauges;
pub mod generation;
pub mod imports;
pub(crate) mod interpose;
pub mod mappings;
pub(crate) mod memory;
pub(crate) mod pages;
pub mod process;
pub mod resident;
pub mod signals;
pub mod sigterm;
pub mod thread_exit;
pub mod threads;
pub(crate) mod valgrind;
pub mod wakeup;

pub use memory::trim_malloc;
