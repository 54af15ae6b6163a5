//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and allocates none, so it knows no other folder, nor libtorch or Python.

mod account;
mod refusal;
mod size;

#[cfg(extension)]
pub(crate) use account::{Account, Leftover, Pass, TOTAL};
pub(crate) use account::{Budget, Charge};
#[cfg(all(test, extension))]
pub(crate) use refusal::OverLimit;
pub(crate) use refusal::{AccountId, Refusal};
#[cfg(extension)]
pub(crate) use size::{Bytes, parse_size};
