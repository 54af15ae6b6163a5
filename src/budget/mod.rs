//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and allocates none, so it knows no other folder, nor libtorch or Python.

mod account;
mod refusal;
mod size;

#[cfg(extension)]
pub(crate) use account::{Account, Pass, Residue, TOTAL};
pub(crate) use account::{Budget, Charge};
pub(crate) use refusal::{OverLimit, Refusal};
#[cfg(extension)]
pub(crate) use size::{Bytes, parse_size};
