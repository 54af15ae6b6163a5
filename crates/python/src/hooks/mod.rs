//! All that we patch in torch, CPython and the standard library, as one list.
//!
//! Importing patches nothing. Each feature calls [`require`] as it is used, which installs the
//! hooks that it needs. None is ever taken out again, since any thread may be inside one.

mod install;
mod list;
mod passes;
mod tensors;

pub use install::{features_of, require};
pub use list::{Feature, HOOKS, Hook};
