//! Finds tensors: in objects that the user passes, in live modules, and behind autograd graphs.
//!
//! It only reads, knows what other threads may be changing, and runs none of the user's code.
//! It may use `host` and `cpython`.

pub mod backward;
pub mod in_use;
mod saved;
mod search;
pub mod training;
mod variables;

pub use saved::{GraphNode, Graphs};
pub use search::{Found, Reach, attribute_dict, search, search_all};
pub use variables::{Variable, globals_of_users_modules, named, variables};
