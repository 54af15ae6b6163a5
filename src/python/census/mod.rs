//! Takes stock of live tensors for a report: where each was born, what holds it, and what it pins.
//!
//! It changes nothing, and runs none of the user's code. It may use every folder but `bindings`.

mod autocast;
mod collection;
mod describe;
mod devices;
pub(crate) mod history;
mod holders;
mod paths;
pub(crate) mod peak;
mod roots;
mod steps;
mod survey;
mod walk;
pub(crate) mod watch;

pub(crate) use holders::paths_to;
pub(crate) use roots::{Extent, find_again};
pub(crate) use survey::{Subject, take, take_fully};
