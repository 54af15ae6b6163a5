//! Ownership: the owner token, the scopes that list tokens, loans, and thread checks at run time.
//!
//! It may use `budget`. It knows neither libtorch nor Python.

mod ledger;
mod lender;
mod owner;
mod thread_bound;

pub use ledger::{Ledger, Stats, bump, paying_with, with_current};
pub use lender::{Lender, Loan};
pub use owner::{Owner, Plain, Region, Release};
pub use thread_bound::{ReleaseQueue, ThreadBound, Unavailable};
