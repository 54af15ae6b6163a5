//! Makes a step fit a GPU, or its limit there, by moving out the storages that only autograd holds.
//!
//! It may use `budget`, `pager` and `os`, and knows neither libtorch nor Python: a storage is whatever
//! implements [`Storage`]. Each saved tensor holds a [`Claim`] on its storage, and asks it for the
//! bytes before each use. A storage whose users are all claims is *idle*, and only then can it
//! move.
//!
//! An arena's [`Spiller`] has a `policy` for each device, which decides what moves and when.
//! `saved` moves one storage, `shared` locks it, `order` keeps them in the order in which backward will need them, and
//! [`LastPasses`] carry over to a line's next pass. A storage's `replica` is in `pinned` memory, or
//! else in the pager's file.
//!
//! A storage's lock comes before its policy's, and no thread takes two storages' locks. No memory is
//! allocated or freed under either, on the device or the host. That may come back here for room, and
//! torch may take the GIL to record it.

mod all;
mod census_guard;
mod claim;
mod fork;
mod inherited;
mod last_pass;
mod order;
mod pinned;
mod policy;
mod refuge;
mod replica;
mod saved;
mod shared;
mod spiller;
mod storage;
#[cfg(test)]
mod tests;

pub use all::{LastResort, Spillers};
pub use census_guard::CensusGuard;
pub use claim::{Claim, Unavailable};
pub use last_pass::LastPasses;
pub use pinned::note_cache_emptied;
pub use spiller::Spiller;
pub use storage::{Buffer, Storage};
