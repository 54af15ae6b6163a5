//! Finds tensors: in objects that the user passes, in live modules, and behind autograd graphs.
//!
//! It only reads, knows what other threads may be changing, and runs none of the user's code.
//! It may use `host` and `cpython`.

pub(crate) mod backward;
mod saved;
mod search;
pub(crate) mod training;
mod variables;

pub(crate) use saved::{GraphNode, Graphs};
pub(crate) use search::{Found, Reach, attribute_dict, search, search_all};
pub(crate) use variables::{
    Variable, globals_of_users_modules, named, operands_of_other_threads, variables,
};
