//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and hands out none, so it knows no other folder, nor libtorch or Python.
//! A [`Budget`] opens an account, and each block holds a [`Charge`] on one. `tree` does the sums.

mod account;
mod charge;
mod leftover;
mod lock;
mod refusal;
mod shards;
mod size;
#[cfg(all(test, extension))]
mod tests;
#[cfg(extension)]
mod total;
mod tree;

pub(crate) use account::Budget;
pub(crate) use charge::Charge;
pub(crate) use refusal::{AccountId, Refusal};
pub(crate) use shards::{AccountsLocked, lock_accounts};
#[cfg(extension)]
pub(crate) use {
    account::Account,
    leftover::{Leftover, Pass},
    size::{Bytes, parse_size},
    total::TOTAL,
};
