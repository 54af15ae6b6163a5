//! Handles (`Owned`, `Shared`, `Resource` and transfer tickets): one owner, and one release.

mod borrow;
mod close;
mod create;
mod custody;
mod handle;
mod named;
mod others;
mod outside;
mod payload;
mod registry;
pub mod threads;

pub use borrow::Borrow;
pub use close::{
    abandon_at_exit, as_handles, close_all, has_native_state, releasable, release_now,
};
pub use create::{hold_pointer, own, replace, share};
pub use handle::Handle;
pub use others::OwnedByHandles;
