//! Ownership: scopes, owner tokens and release queues. It knows neither libtorch nor Python.

mod current;
mod ledger;
mod owner;
#[cfg(any(test, feature = "python"))]
mod ticket;

pub(crate) use current::{paying_with, with_current};
pub use ledger::Stats;
pub(crate) use ledger::{Ledger, bump};
pub(crate) use owner::{Owner, Region, Release};
#[cfg(feature = "python")]
pub(crate) use ticket::{Home, Refused, Ticket};
