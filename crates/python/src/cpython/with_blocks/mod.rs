//! Finds the `with` statements in bytecode, and which of the names that each assigns are its
//! locals.
//!
//! It may use `bytecode`, `code`, `gil` and `object`, and reads no frame.

mod access;
mod bodies;
mod callees;
mod carried;
mod flow;
mod helpers;
mod idioms;
mod liveness;
mod loops;

pub use access::Place;
pub use bodies::{WithBlock, WithBlocks};
pub use callees::know_callees;
