//! Takes stock of live tensors for a report: where each was born, what holds it, and what it pins.
//!
//! It changes nothing, and runs none of the user's code. It may use every folder but `bindings`.

pub(crate) mod history;
mod paths;
pub(crate) mod peak;
mod survey;
mod walk;
pub(crate) mod watch;

pub(crate) use survey::{Subject, take};
