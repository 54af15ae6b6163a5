//! Every system call that the crate makes. Linux is the supported platform.

pub(crate) mod memory;
pub(crate) mod process;
#[cfg(feature = "python")]
pub(crate) mod threads;
pub(crate) mod valgrind;
