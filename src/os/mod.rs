//! Every system call that the crate makes. Linux is the supported platform.
//!
//! It uses no other folder.

#[cfg(extension)]
pub(crate) mod file;
#[cfg(extension)]
pub(crate) mod huge_pages;
pub(crate) mod imports;
#[cfg(extension)]
pub(crate) mod library;
pub(crate) mod memory;
#[cfg(extension)]
pub(crate) mod openmp;
pub(crate) mod process;
#[cfg(extension)]
pub(crate) mod resident;
#[cfg(extension)]
pub(crate) mod sigterm;
#[cfg(extension)]
pub(crate) mod thread_exit;
pub(crate) mod valgrind;
#[cfg(extension)]
pub(crate) mod wakeup;
