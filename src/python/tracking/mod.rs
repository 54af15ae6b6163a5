//! Arenas and what is born in them: which arena is current, and the hooks that see each tensor.
//!
//! It records and counts, and releases nothing. It may use `host` and `cpython`.

mod arena;
mod backward;
mod births;
pub(crate) mod budgets;
pub(crate) mod current;
pub(crate) mod generation;
pub(crate) mod hooks;
pub(crate) mod loans;
pub(crate) mod looks;
mod members;
mod membership;
mod options;
mod profile;
pub(crate) mod profile_hooks;
pub(crate) mod recorder;
pub(crate) mod refusal;
mod resize;
mod site;
mod spill;
mod stack;

pub(crate) use arena::{Arena, Attachment};
pub(crate) use backward::lend_to_passes;
pub(crate) use births::{BIRTHS, Births, Record, record_birth};
pub(crate) use options::{Limit, Options, Policy, Purpose};
pub(crate) use site::Site;
pub(crate) use spill::Spill;
