//! Gives back the pages of data files that the program has mapped, as `np.memmap` and Arrow do. They
//! are resident once read, but their file has them, so they come back by themselves.
//!
//! Dropping pages would destroy any other memory, and we do not own these addresses. So each change to
//! a mapping is announced, and one that comes between our check and our drop calls the drop off.

use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::thread;
use std::time::Instant;

use super::guard::{Listed, Ranges, wrap};
use super::state::Pager;
use crate::os::interpose::Wrapper;
use crate::os::{mappings, pages};
use crate::thresholds::{LEAST_MAPPED_DATA, SAMPLE_COST_SHARE};

static CHANGING: Ranges<1024> = Ranges::new();
static CANDIDATES: Ranges<4096> = Ranges::new();
static PHASE: AtomicU8 = AtomicU8::new(IDLE);

const IDLE: u8 = 0;
const CHECKING: u8 = 1;
const DROPPING: u8 = 2;

/// For all that changes a mapping but `munmap`, which `adoption` wraps.
pub(super) fn wrappers() -> [Wrapper; 3] {
    fn announce(start: usize, len: usize) -> Listed {
        announce_change(&(start..start.saturating_add(len)))
    }
    [
        wrap!(c"mmap", |arguments @ [start, len, _, flags, ..], call| {
            let _announced = (flags as i32 & libc::MAP_FIXED != 0).then(|| announce(start, len));
            call(arguments)
        }),
        wrap!(c"mremap", |arguments @ [start, len, new_len, flags, target, _], call| {
            let is_fixed = flags as i32 & libc::MREMAP_FIXED != 0;
            let _announced = (announce(start, len), is_fixed.then(|| announce(target, new_len)));
            call(arguments)
        }),
        wrap!(c"mprotect", |arguments @ [start, len, ..], call| {
            let _announced = announce(start, len);
            call(arguments)
        }),
    ]
}

/// Keep the result while unmapping or replacing the range, or changing its access. The caller may
/// hold `malloc`'s locks, so it waits only for the drop itself, which allocates nothing.
pub(super) fn announce_change(range: &Range<usize>) -> Listed {
    let listed = loop {
        match CHANGING.add(range) {
            Some(listed) => break listed,
            None => thread::yield_now(),
        }
    };
    while CANDIDATES.overlaps(range)
        && PHASE.compare_exchange(CHECKING, IDLE, SeqCst, SeqCst) == Err(DROPPING)
    {
        thread::yield_now();
    }
    listed
}

/// For the child of a `fork`, which has none of the threads that were in calls.
pub(super) fn start_child() {
    CHANGING.clear();
}

impl Pager {
    /// As [`Self::drop_data_pages`], unless a look has lately been in vain.
    pub fn drop_data_pages_if_due(&mut self) {
        let start = Instant::now();
        if start >= self.data_files_due && !self.drop_data_pages() {
            self.data_files_due = start + start.elapsed() * SAMPLE_COST_SHARE as u32;
        }
    }

    /// Says whether there were any. Holding the lock keeps out `fork`, and a second caller.
    pub fn drop_data_pages(&self) -> bool {
        let mut views = mappings::views_of_disk(LEAST_MAPPED_DATA);
        // A block is read-only too while it moves.
        views.retain(|view| self.table.overlapping(view).next().is_none());
        PHASE.store(CHECKING, SeqCst);
        let listed: Vec<_> = views.iter().map_while(|view| CANDIDATES.add(view)).collect();
        views.truncate(listed.len());
        views.retain(|view| !CHANGING.overlaps(view));
        if !views.is_empty() {
            views = mappings::resident_views(&views, LEAST_MAPPED_DATA);
        }
        if PHASE.compare_exchange(CHECKING, DROPPING, SeqCst, SeqCst).is_ok() {
            // SAFETY: each has only its file's pages, and has not changed since that was checked.
            views.iter().for_each(|view| _ = unsafe { pages::discard(view) });
        }
        PHASE.store(IDLE, SeqCst);
        !views.is_empty()
    }
}
