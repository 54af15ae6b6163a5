//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and hands out none, so it knows no other folder, nor libtorch or Python.
//! A [`Budget`] opens an account, a [`Payer`] names the accounts that an allocation counts in, and
//! each block holds a [`Charge`] on them. `tree` does the sums.

mod account;
pub(crate) mod by_address;
mod charge;
mod device;
mod forest;
mod leftover;
mod limits;
mod lock;
mod observer;
mod payer;
mod refusal;
mod shards;
mod shared;
mod size;
#[cfg(all(test, extension))]
mod tests;
#[cfg(extension)]
mod total;
mod tree;

pub(crate) use account::{Account, Budget};
pub(crate) use charge::{Charge, Reservation};
pub(crate) use device::Device;
pub(crate) use limits::Limits;
pub(crate) use payer::{Failure, Payer};
pub(crate) use refusal::{AccountId, Refusal};
pub(crate) use shards::{AccountsLocked, lock_accounts};
pub(crate) use shared::Entry;
#[cfg(extension)]
pub(crate) use {
    leftover::{Leftover, Pass},
    observer::Observer,
    refusal::OverLimit,
    shared::SharedBudget,
    size::{Bytes, parse_size},
    total::Total,
};
