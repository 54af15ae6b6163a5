//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and allocates none, so it knows no other folder, nor libtorch or Python.

mod account;
mod refusal;
mod size;

#[cfg(feature = "python")]
pub(crate) use account::{Account, TOTAL};
pub(crate) use account::{Budget, Charge};
#[cfg(any(test, feature = "python"))]
pub(crate) use account::{Pass, Residue};
pub(crate) use refusal::{OverLimit, Refusal};
#[cfg(feature = "python")]
pub(crate) use size::{Bytes, parse_size};
