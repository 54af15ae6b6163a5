//! The state of arenas: which one is current, and what was born in each.
//!
//! It records and counts, and releases nothing.

mod arena;
mod births;
pub mod current;
pub mod loans;
mod members;
mod membership;
mod options;
pub mod recorder;
pub mod samples;
mod site;
mod spill;
mod stack;

pub use arena::{Arena, Attachment};
pub use births::{BIRTHS, Births, Record, record_birth};
pub use options::{Options, Policy, Purpose};
pub use site::Site;
pub use spill::Spill;
