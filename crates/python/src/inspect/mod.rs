//! Takes stock of live tensors for a report: where each was born, what holds it, and what it pins.
//!
//! It changes nothing, and runs none of the user's code. It may use every folder but `api`.

mod autocast;
mod collection;
mod describe;
mod devices;
pub mod history;
mod holders;
mod paths;
pub mod peak;
mod piles;
mod roots;
mod steps;
mod survey;
pub mod trace;
mod walk;
pub mod watch;

pub use holders::paths_to;
pub use roots::{Extent, find_again};
pub use survey::{Subject, take, take_fully};
