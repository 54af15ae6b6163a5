//! Releases tensor objects, and keeps what their errors will say.
//!
//! It does not choose what goes: `block` and `owned` do. It may use `tracking`, `reach`, `host` and `cpython`.

mod captures;
mod dry_run;
mod failures;
mod forced;
mod in_use;
mod record;
mod tombstone;

pub(crate) use captures::{Capture, is_capturing, may_be_in_a_graph};
pub(crate) use dry_run::warn_on_use;
pub(crate) use failures::Failures;
pub(crate) use forced::{count_calls, finish_pending, force, may_back_an_array, trim};
pub(crate) use record::{Reason, mark_dry_run, prepare, record_of, released_error};
pub(crate) use tombstone::{is_released, release_unshared};
