//! Ownership: the owner token, the scopes that list tokens, loans, and thread checks at run time.
//!
//! It may use `budget`. It knows neither libtorch nor Python.

#[cfg(not(extension))]
mod current;
mod ledger;
mod lender;
mod owner;
#[cfg(extension)]
mod thread_bound;

pub use ledger::Stats;
pub(crate) use ledger::{Ledger, bump};
pub(crate) use lender::{Lender, Loan};
pub(crate) use owner::{Owner, Release};
#[cfg(extension)]
pub(crate) use thread_bound::{ReleaseQueue, ThreadBound, Unavailable};
#[cfg(not(extension))]
pub(crate) use {
    current::{paying_with, with_current},
    owner::Region,
};
