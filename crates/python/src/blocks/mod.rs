//! Entering and ending a `with arena():`, and what the user can do to its members in between.
//!
//! This is where it is decided what goes and what escapes.

mod budget;
mod exit;
mod free_graphs;
mod lifecycle;
mod limit;
mod locals;
pub mod members;
mod opening;
mod out_of_memory;
pub mod profiling;
mod statement;

pub use budget::BudgetBlocks;
pub use lifecycle::{Block, Unscoped};
pub use out_of_memory::is_out_of_memory;
