//! Entering and ending a `with arena():`, and what the user can do to its members in between.
//!
//! This is where it is decided what goes and what escapes. It may use every folder but `census`
//! and `bindings`.

mod budget;
mod bypass;
mod exit;
mod free_graphs;
mod lifecycle;
mod locals;
pub(crate) mod members;
mod out_of_memory;
mod statement;
mod unenforced;

pub(crate) use budget::BudgetBlocks;
pub(crate) use bypass::Watchers;
pub(crate) use lifecycle::{Block, Unscoped};
