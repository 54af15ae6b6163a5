//! Keeps a job, or an arena that spills, within a limit by moving whole blocks to a file.
//!
//! It may use `pool`, `budget` and `os`, and knows neither libtorch nor Python.
//!
//! A block never changes its address, and while it is out that address is a mapping of the file. So
//! every access is right whatever the policy does, and the policy decides only how long it takes.
//!
//! - Values are kept by `moves`, behind the barriers of `guard`, in the files of `disk`.
//! - Limits are kept by `relief` for what asks first, and by `watcher` for what does not. `room`
//!   measures for both, and `job` shares the figures among processes. `auto` keeps the one
//!   limit that nobody has set.
//! - Time is saved by `ahead`, from the `forecast` that `operators` feeds.

mod adoption;
mod ahead;
mod auto;
mod blocks;
mod data_files;
mod disk;
mod forecast;
mod fork;
mod group;
mod guard;
mod job;
mod limit;
mod malloc;
mod moves;
mod operators;
mod outsiders;
mod published;
mod relief;
mod residency;
mod room;
mod running;
mod spares;
mod spilling;
mod state;
mod table;
mod watcher;

use std::sync::atomic::Ordering::Relaxed;

pub use blocks::{allocate, free, with_charge};
pub(crate) use disk::Extent;
pub use disk::{folder_on_disk, usable_folder};
pub use limit::{
    Paging, allowed, enforce, install, install_for_job, join, paging, parse_memory, parse_percent,
    prepare_job, set_limit,
};
pub use operators::{Operand, adopt, enter_operator, leave_operator, smallest_operand};
pub(crate) use outsiders::{make_room_for_unmovable, room_for_unmovable, take_extent};
pub use relief::least_limit;
pub use spilling::{PassStart, Spilling};

/// Whether the job has a memory limit.
#[inline]
pub fn is_limited() -> bool {
    published::LIMIT.load(Relaxed) > 0
}

/// The resident bytes of the blocks that the pager has, in use or spare.
pub fn reserved_bytes() -> usize {
    if_started(|pager| pager.table.sums().counted + pager.spares.bytes).unwrap_or(0)
}

/// The part of that which no file backs, and which is the pager's own.
pub fn anonymous_bytes() -> usize {
    let is_plain = |it: &&table::Block| {
        it.origin == table::Origin::Own && matches!(it.backing, moves::Backing::Memory)
    };
    if_started(|pager| {
        pager.table.blocks().filter(is_plain).map(|it| it.counted).sum::<usize>()
            + pager.spares.bytes
    })
    .unwrap_or(0)
}

/// Gives idle memory and disk space back now.
pub fn trim() {
    if_started(state::Locked::trim);
}

/// Until then `fork` does not know of the lock.
fn if_started<R>(work: impl FnOnce(&mut state::Locked) -> R) -> Option<R> {
    (smallest_operand() != usize::MAX).then(|| work(&mut state::lock()))
}
