//! Releases tensor objects, and keeps what their errors will say.
//!
//! It does not choose what goes: `blocks` and `owners` do.

mod addresses;
mod captures;
mod dry_run;
mod failures;
mod forced;
mod record;
mod tombstone;

pub use addresses::{follow_addresses, may_be_known_elsewhere};
pub use captures::{Capture, may_be_in_a_graph};
pub use dry_run::warn_on_use;
pub use failures::Failures;
pub use forced::{count_calls, finish_pending, force, may_back_an_array, trim};
pub use record::{Reason, mark_dry_run, prepare, record_of, released_error};
pub use tombstone::{is_released, release_unshared};
