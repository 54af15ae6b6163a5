//! The arithmetic of a profile: what the peak was made of, and each line's bytes over time.
//!
//! It uses no other folder, and knows neither libtorch nor Python. Nothing in it needs the GIL.

mod source;
mod table;
#[cfg(test)]
mod tests;
mod trace;
mod tracks;

pub use source::{ModuleName, Place, Role, Source};
pub use table::{BlockId, Sum, Table};
pub use trace::{Life, Traits};
pub use tracks::Tracks;
