//! Handles (`Owned`, `Resource` and their transfer tickets): one owner, one thread, one release.
//!
//! It may use `release`, `tracking`, `reach`, `host` and `cpython`.

mod close;
mod create;
mod handle;
mod others;
mod payload;
mod registry;
pub(crate) mod threads;

pub(crate) use close::{
    abandon_at_exit, as_handles, close_all, has_native_state, releasable, release_now,
};
pub(crate) use create::{hold_pointer, own};
pub(crate) use handle::Handle;
pub(crate) use others::OwnedByHandles;
