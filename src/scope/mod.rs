//! Ownership: the owner token, the scopes that list tokens, and tickets for Python's handles.
//!
//! It may use `budget`. It knows neither libtorch nor Python.

#[cfg(not(extension))]
mod current;
mod ledger;
mod owner;
#[cfg(extension)]
mod ticket;

pub use ledger::Stats;
pub(crate) use ledger::{Ledger, bump};
pub(crate) use owner::{Owner, Release};
#[cfg(extension)]
pub(crate) use ticket::{Home, Refused, Ticket};
#[cfg(not(extension))]
pub(crate) use {
    current::{paying_with, with_current},
    owner::Region,
};
