//! Handles (`Owned`, `Shared`, `Resource` and transfer tickets): one owner, and one release.
//!
//! It may use `release`, `tracking`, `reach`, `host` and `cpython`.

mod borrow;
mod close;
mod create;
mod custody;
mod handle;
mod others;
mod payload;
mod registry;
pub(crate) mod threads;

pub(crate) use borrow::Borrow;
pub(crate) use close::{
    abandon_at_exit, as_handles, close_all, has_native_state, releasable, release_now,
};
pub(crate) use create::{hold_pointer, own, replace, share};
pub(crate) use handle::Handle;
pub(crate) use others::OwnedByHandles;
