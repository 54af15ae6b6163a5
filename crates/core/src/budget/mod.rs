//! Who pays for memory: accounts, their limits, and sizes as text.
//!
//! It counts bytes and hands out none, so it knows no other folder, nor libtorch or Python.
//! A [`Budget`] opens an account, a [`Payer`] names the accounts that an allocation counts in, and
//! each block holds a [`Charge`] on them. `tree` and `shared` do the sums.

mod account;
pub mod by_address;
mod card;
mod chain;
mod charge;
mod cover;
mod device;
mod forest;
mod lock;
mod observer;
mod payer;
mod refusal;
mod shards;
mod shared;
#[cfg(test)]
mod shared_tests;
mod size;
#[cfg(test)]
mod tests;
mod totals;
mod tree;

pub use account::{Account, Budget};
pub use card::{Cache, Card};
pub use chain::Link;
pub use charge::{Charge, Reservation};
pub use cover::{Cover, LimitedArena, Named};
pub use device::{Device, Limits};
pub use observer::Observer;
pub use payer::Payer;
pub use refusal::{AccountId, Failure, OverLimit, Refusal};
pub(crate) use shards::{AccountsLocked, lock_accounts};
pub use shared::{Entry, Figures, SharedBudget};
pub use size::{Bytes, parse_size};
pub use totals::{Leftover, Pass, Total};
