//! Finds the `with` statements in bytecode, and which of the names that each assigns are its locals.
//!
//! It may use `bytecode`, `code`, `gil` and `object`, and reads no frame.

mod access;
mod bodies;
mod carried;
mod flow;
mod helpers;
mod idioms;
mod liveness;
mod loops;

pub(crate) use access::Place;
pub(crate) use bodies::{WithBlock, WithBlocks};
