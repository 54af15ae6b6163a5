//! The arithmetic of a profile: what the peak was made of, and each line's bytes over time.
//!
//! It uses no other folder, and knows neither libtorch nor Python. Nothing in it needs the GIL.

mod source;
mod table;
#[cfg(test)]
mod tests;
mod tracks;

pub(crate) use {
    source::{ModuleName, Place, Role, Source},
    table::{BlockId, Sum, Table},
    tracks::Tracks,
};
