//! Which of the pool's 2 MiB frames are committed, and moving resident pages between them.
//!
//! Both split the kernel's mappings, of which a process may have 65,530. So both are rationed.

use super::ranges::{Range, Ranges};
use crate::os::memory::{self, FRAME, MoveError};
use crate::os::valgrind;

/// With more committed runs than this, none is split: the pages go back, but stay committed.
const MAX_RUNS: usize = 2048;
/// A frame that was moved into may stay a mapping of its own until it is decommitted.
const MAX_MOVED: usize = 8192;

pub(super) struct Frames {
    committed: Ranges,
    moved: Ranges,
    has_failed_to_move: bool,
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
        if frames.is_empty() || self.committed.run_count() >= MAX_RUNS && would_split() {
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

    #[cfg(test)]
    pub(super) fn committed(&self) -> impl Iterator<Item = Range> {
        self.committed.at_least(0)
    }

    #[cfg(test)]
    pub(super) fn stop_moving(&mut self) {
        self.has_failed_to_move = true;
    }

    pub(super) fn can_move(&self) -> bool {
        !self.has_failed_to_move && self.moved.page_bytes() < MAX_MOVED * FRAME
    }

    /// # Safety
    /// As for [`memory::move_frame`].
    pub(super) unsafe fn move_pages(
        &mut self,
        source: &Range,
        target: &Range,
    ) -> Result<(), MoveError> {
        // SAFETY: passed on from the caller.
        let result = unsafe { memory::move_frame(source.start, target.start) };
        self.has_failed_to_move = result.is_err();
        if result.is_ok() && !self.moved.contains(target) {
            self.moved.insert(target.clone());
        }
        result
    }
}
