//! Makes a step fit its limit, by moving out the storages that only autograd holds.
//!
//! It may use `budget` and `os`, and knows neither libtorch nor Python: a storage is whatever
//! implements [`Storage`]. Each saved tensor holds a [`Claim`] on its storage, and asks it for the
//! bytes before each use. A storage whose users are all claims is *idle*, and only then can it move.
//!
//! An arena's [`Spiller`] has a `policy` for each device, which decides what moves and when. `saved`
//! moves one storage, `book` keeps them in the order in which backward will need them, and
//! [`Lessons`] carry over to a line's next pass. `disk` is where the CPU's storages go.
//!
//! A storage's lock comes before the book's, and no thread takes two storages' locks. No block is
//! allocated under either, since that may come back here for room. None is freed there, since torch
//! may take the GIL to record that.

mod book;
mod claim;
mod disk;
mod fork;
mod inherited;
mod lesson;
mod onlookers;
mod pinned;
mod policy;
mod replica;
mod saved;
mod spiller;
mod storage;
#[cfg(test)]
mod tests;

pub(crate) use claim::{Claim, Unavailable};
pub(crate) use disk::Disk;
pub(crate) use lesson::Lessons;
pub(crate) use onlookers::Onlooker;
pub(crate) use pinned::pinned_pieces;
pub(crate) use replica::{Replica, Urgency};
pub(crate) use spiller::Spiller;
pub(crate) use storage::Storage;
