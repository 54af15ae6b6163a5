//! The free space in the chunks of one kind: where a span goes, and which pages go back.
//!
//! A free address is *idle* if its page may be resident, and *absent* if it is known not to be.

use std::mem;

use super::chunks::{self, CHUNK, Kind};
use super::frames::Frames;
use super::ranges::{Range, Ranges, overlap};
use super::slabs::SLAB;
use crate::os::memory::{self, FRAME, PAGE, inward, outward};
use crate::thresholds::LARGEST_RESERVATION;

pub(super) struct Spans {
    kind: Kind,
    idle: Ranges,
    /// The part of `idle` that has been so since the last sweep.
    stale: Ranges,
    absent: Ranges,
    reserved: usize,
    /// The bytes that are reserved and not absent.
    held: usize,
}

/// Handing spans out and taking them back.
impl Spans {
    pub(super) const fn new(kind: Kind) -> Self {
        Self {
            kind,
            idle: Ranges::new(),
            stale: Ranges::new(),
            absent: Ranges::new(),
            reserved: 0,
            held: 0,
        }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.held
    }

    /// Pages that are partly in use do not count.
    pub(super) fn idle_bytes(&self) -> usize {
        self.idle.page_bytes()
    }

    /// A span that needs no new page.
    #[inline]
    pub(super) fn take_idle(&mut self, len: usize) -> Option<Range> {
        self.idle.pop_best_fit(len).inspect(|span| self.stale.remove(span))
    }

    /// A free place for a span that no idle run can hold. It starts in one if it can.
    pub(super) fn place(&self, len: usize) -> Option<Range> {
        let extends = |run: &Range| self.absent.contains(&(run.end..run.start + len));
        let longest = self.idle.longest().filter(|run| run.len() < len && extends(run));
        let run = longest.or_else(|| {
            let hole = self.absent.at_least(len).next()?;
            Some(self.idle.around(hole.start - 1).unwrap_or(hole))
        })?;
        Some(run.start..run.start + len)
    }

    /// A free place with no resident page.
    pub(super) fn place_apart(&self, len: usize) -> Option<Range> {
        self.absent.at_least(len).next().map(|hole| hole.start..hole.start + len)
    }

    /// Takes a committed place, and says whether any of its pages is new.
    pub(super) fn take_place(&mut self, span: &Range) -> bool {
        let held = self.held;
        self.fill(&outward(span, self.unit()));
        self.unlist_idle(span);
        self.held > held
    }

    #[inline]
    pub(super) fn give(&mut self, span: Range) {
        self.idle.insert(span);
    }

    /// What is absent or purged comes in multiples of this, which keeps slabs aligned.
    fn unit(&self) -> usize {
        if self.kind == Kind::Slabs { SLAB } else { PAGE }
    }

    fn unlist_idle(&mut self, range: &Range) {
        self.idle.remove(range);
        self.stale.remove(range);
    }
}

/// Address space.
impl Spans {
    /// Adds room for `len` bytes, in place of the empty chunks that were too few.
    pub(super) fn grow(&mut self, len: usize, frames: &mut Frames) -> Option<()> {
        self.release_empty_chunks(frames);
        let chunks = chunks::reserve(self.kind, len.max(self.reserved.min(LARGEST_RESERVATION)))?;
        self.reserved += chunks.len();
        self.absent.insert(chunks);
        Some(())
    }

    pub(super) fn release_empty_chunks(&mut self, frames: &mut Frames) {
        let empty: Vec<_> = self.absent.at_least(CHUNK).map(|run| inward(&run, CHUNK)).collect();
        for chunks in empty {
            // SAFETY: no part of them is in use, and they leave the books here.
            if !chunks.is_empty() && unsafe { chunks::release(self.kind, chunks.clone()) } {
                frames.forget(&chunks);
                self.abandon(&chunks);
            }
        }
    }

    /// Never uses an absent range again.
    pub(super) fn abandon(&mut self, range: &Range) {
        self.absent.remove(range);
        self.reserved -= range.len();
    }
}

/// Moving pages.
impl Spans {
    /// The frames that are idle as a whole, those of the shortest runs first.
    pub(super) fn idle_frames(&self) -> impl Iterator<Item = Range> {
        self.idle.at_least(FRAME).flat_map(|run| frames_in(inward(&run, FRAME)).rev())
    }

    /// The frames that a place touches, and that are absent as a whole.
    pub(super) fn absent_frames(&self, span: &Range) -> impl Iterator<Item = Range> {
        frames_in(outward(span, FRAME)).filter(|frame| self.absent.contains(frame))
    }

    /// Counts what is absent in `range` as idle, since pages have come or may come there.
    pub(super) fn fill(&mut self, range: &Range) {
        while let Some(piece) = self.absent.pop_within(range) {
            self.held += piece.len();
            self.idle.insert(piece);
        }
    }
}

/// Giving pages back.
impl Spans {
    /// The length of the longest idle run, if it has something to purge.
    pub(super) fn purgeable_len(&self) -> Option<usize> {
        self.idle.longest().filter(|run| !inward(run, self.unit()).is_empty()).map(|run| run.len())
    }

    /// Purges about `bytes` from the end of the longest idle run. Says whether it could.
    pub(super) fn purge_longest(&mut self, bytes: usize, frames: &mut Frames) -> bool {
        let Some(run) = self.idle.longest() else { return false };
        let run = inward(&run, self.unit());
        let end = outward(&(run.end.saturating_sub(bytes)..run.end), SLAB);
        self.purge(&overlap(&run, &end), frames)
    }

    /// Purges what has stayed idle since the last sweep, or `everything` that is idle.
    /// Says whether there is more for a later sweep.
    pub(super) fn sweep(&mut self, everything: bool, frames: &mut Frames) -> bool {
        let stale = mem::replace(&mut self.stale, Ranges::new());
        let doomed = if everything { self.idle.clone() } else { stale };
        for run in doomed.at_least(PAGE) {
            self.purge(&run, frames);
        }
        self.release_empty_chunks(frames);
        self.stale = self.idle.clone();
        self.idle_bytes() > 0
    }

    /// Gives back the whole pages of an idle range, and decommits the frames that this empties.
    pub(super) fn purge(&mut self, range: &Range, frames: &mut Frames) -> bool {
        let pages = inward(range, self.unit());
        debug_assert!(pages.is_empty() || self.idle.contains(&pages));
        // SAFETY: the pages are idle, so no block is on them.
        if pages.is_empty() || !unsafe { memory::purge(pages.clone()) } {
            return false;
        }
        self.vacate(&pages, frames);
        true
    }

    /// Counts an idle range as absent, since its pages have gone.
    pub(super) fn vacate(&mut self, pages: &Range, frames: &mut Frames) {
        self.unlist_idle(pages);
        self.held -= pages.len();
        let hole = self.absent.insert(pages.clone());
        // SAFETY: the frames lie in our chunks, and are absent as a whole.
        unsafe { frames.decommit(&overlap(&inward(&hole, FRAME), &outward(pages, FRAME))) };
    }
}

fn frames_in(range: Range) -> impl DoubleEndedIterator<Item = Range> {
    range.step_by(FRAME).map(|start| start..start + FRAME)
}
