//! Handles (`Owned`, `Resource` and their transfer tickets): one owner, one thread, one release.
//!
//! It may use `release`, `tracking`, `reach`, `host` and `cpython`.

mod close;
mod create;
mod handle;
mod payload;
mod registry;
pub(crate) mod threads;

pub(crate) use close::{abandon_at_exit, as_handles, close_all, owned_tensors, releasable};
pub(crate) use create::{hold_pointer, own};
pub(crate) use handle::Handle;
