//! Which of the pool's 2 MiB frames are committed, and moving resident pages between them.
//!
//! Both split the kernel's mappings, of which a process may have 65,530. So both are rationed.

use super::ranges::{Range, Ranges};
use crate::os::memory::{self, FRAME, MoveError};
use crate::os::valgrind;
use crate::thresholds::{MOST_COMMITTED_RUNS, MOST_MOVED_FRAMES};

pub(super) struct Frames {
    pub(super) committed: Ranges,
    moved: Ranges,
    pub(super) has_failed_to_move: bool,
}

impl Frames {
    pub(super) const fn new() -> Self {
        Self { committed: Ranges::new(), moved: Ranges::new(), has_failed_to_move: false }
    }

    /// # Safety
    /// The range must be whole frames of the caller's chunks.
    pub(super) unsafe fn commit(&mut self, frames: &Range) -> bool {
        while let Some(gap) = self.committed.last_gap_within(frames) {
            // SAFETY: passed on from the caller.
            if !unsafe { memory::commit(gap.clone()) } {
                return false;
            }
            valgrind::forbid(gap.start, gap.len());
            self.committed.insert(gap);
        }
        true
    }

    /// Gives back the pages too. Says whether it did.
    ///
    /// # Safety
    /// As for [`Self::commit`], and the frames must hold nothing that will be read again.
    pub(super) unsafe fn decommit(&mut self, frames: &Range) -> bool {
        let would_split = || self.committed.contains(&(frames.start - 1..frames.end + 1));
        if frames.is_empty() || self.committed.run_count() >= MOST_COMMITTED_RUNS && would_split() {
            return false;
        }
        // SAFETY: passed on from the caller.
        let is_done = unsafe { memory::decommit(frames.clone()) };
        if is_done {
            self.forget(frames);
        }
        is_done
    }

    /// For frames that are no longer mapped as they were.
    pub(super) fn forget(&mut self, frames: &Range) {
        self.committed.remove(frames);
        self.moved.remove(frames);
    }

    pub(super) fn can_move(&self) -> bool {
        !self.has_failed_to_move && self.moved.page_bytes() < MOST_MOVED_FRAMES * FRAME
    }

    /// # Safety
    /// As for [`memory::move_frame`].
    pub(super) unsafe fn move_pages(&mut self, from: &Range, to: &Range) -> Result<(), MoveError> {
        // SAFETY: passed on from the caller.
        let result = unsafe { memory::move_frame(from.start, to.start) };
        self.has_failed_to_move = result.is_err();
        if result.is_ok() && !self.moved.contains(to) {
            self.moved.insert(to.clone());
        }
        result
    }
}
