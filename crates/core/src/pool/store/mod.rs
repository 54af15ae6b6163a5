//! All the pool's pages, and the rule that bounds them: it holds no more than the most that it has
//! lately had in use, plus [`slack`].
//!
//! A request that no idle run can hold is first given idle pages from elsewhere, by moving them.
//! If the pool still grows past its bound, it purges what it could not use.

#[cfg(test)]
mod tests;

use std::mem;
use std::ops::{Index, IndexMut};

use super::chunks::Kind;
use super::frames::Frames;
use super::large;
use super::ranges::{Range, overlap};
use super::slabs::{SLAB, Slabs};
use super::spans::Spans;
use super::sparse::Sparse;
use crate::os::memory::{self, FRAME, MoveError, outward};
use crate::thresholds::{
    DECLINES_TO_GROW, MOST_SWEEPS_PUT_OFF, RECENT_SPANS, SMALLEST_SPARSE_SPAN,
};

const KINDS: [Kind; 3] = [Kind::Large, Kind::Medium, Kind::Slabs];

/// How far the pool may exceed `bytes` in use. With less, a steady loop would keep purging the
/// holes that its next pass needs.
const fn slack(bytes: usize) -> usize {
    (10 << 20) + bytes / 32
}

struct ByKind([Spans; 3]);

impl Index<Kind> for ByKind {
    type Output = Spans;

    fn index(&self, kind: Kind) -> &Spans {
        &self.0[kind as usize - 1]
    }
}

impl IndexMut<Kind> for ByKind {
    fn index_mut(&mut self, kind: Kind) -> &mut Spans {
        &mut self.0[kind as usize - 1]
    }
}

pub(super) struct Store {
    spans: ByKind,
    slabs: Slabs,
    frames: Frames,
    sparse: Sparse,
    recent: Vec<Range>,
    /// The most that has been in use. It falls when pages go back for having stayed idle.
    peak: usize,
    /// Zero unless the address space is limited.
    declines_left: u32,
    /// The bytes of the spans that were taken since the last tick.
    taken: usize,
    sweeps_put_off: u32,
}

/// Taking and giving.
impl Store {
    pub(super) const fn new() -> Self {
        let spans = [Spans::new(Kind::Slabs), Spans::new(Kind::Medium), Spans::new(Kind::Large)];
        Self {
            spans: ByKind(spans),
            slabs: Slabs::new(),
            frames: Frames::new(),
            sparse: Sparse::new(),
            recent: Vec::new(),
            peak: 0,
            declines_left: 0,
            taken: 0,
            sweeps_put_off: 0,
        }
    }

    /// The start of a span for a block that is too large for a slab.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Option<usize> {
        self.taken = self.taken.saturating_add(len);
        // The span freed last is the one most likely to be in the CPU's caches.
        if let Some(position) = self.recent.iter().rposition(|span| span.len() == len) {
            return Some(self.recent.remove(position).start);
        }
        self.take_span(large::kind_of(len), len).inspect(|_| self.keep_bound())
    }

    #[inline]
    pub(super) fn give(&mut self, span: Range) {
        if span.len() >= SMALLEST_SPARSE_SPAN {
            let is_sparse = self.sparse.judge(&span);
            return self.retire(Kind::Large, span, is_sparse);
        }
        if self.recent.len() == RECENT_SPANS {
            let oldest = self.recent.remove(0);
            self.retire(large::kind_of(oldest.len()), oldest, false);
        }
        self.recent.push(span);
    }

    /// Calls `gather` if the block needs new pages, to be given any span that is free elsewhere.
    pub(super) fn take_small(&mut self, class: usize, gather: fn(&mut Self)) -> Option<usize> {
        let purged = self.slabs.purged_bytes();
        let block = self.slabs.take(class);
        if block.is_some() && self.slabs.purged_bytes() == purged {
            return block;
        }
        gather(self);
        let block = block.or_else(|| {
            let start = self.take_span(Kind::Slabs, SLAB)?;
            // SAFETY: a new span. All of its kind have this size, and so this alignment.
            unsafe { self.slabs.add(start, class) };
            self.slabs.take(class)
        });
        block.inspect(|_| self.keep_bound())
    }

    /// # Safety
    /// `block` must be a small block of this store's, and be given back once.
    pub(super) unsafe fn give_small(&mut self, block: usize) {
        // SAFETY: passed on from the caller.
        if let Some((span, is_partly_purged)) = unsafe { self.slabs.give(block) } {
            self.retire(Kind::Slabs, span, is_partly_purged);
        }
    }

    fn take_span(&mut self, kind: Kind, len: usize) -> Option<usize> {
        self.retire_recent();
        let is_sparse = self.sparse.expects(len);
        let idle = if is_sparse { None } else { self.spans[kind].take_idle(len) };
        idle.or_else(|| self.take_new(kind, len, is_sparse)).map(|span| span.start)
    }

    /// An idle span counts as resident, so one that is `mostly_absent` is purged at once.
    fn retire(&mut self, kind: Kind, span: Range, mostly_absent: bool) {
        self.spans[kind].give(span.clone());
        if mostly_absent {
            self.spans[kind].purge(&span, &mut self.frames);
            self.lower_peak();
        }
    }

    fn retire_recent(&mut self) {
        while let Some(span) = self.recent.pop() {
            self.spans[large::kind_of(span.len())].give(span);
        }
    }
}

/// Growing.
impl Store {
    #[cold]
    fn take_new(&mut self, kind: Kind, len: usize, is_sparse: bool) -> Option<Range> {
        let span = self.try_take_new(kind, len, is_sparse);
        // Under `RLIMIT_AS` every request comes here, and a small one is not worth a sweep.
        if span.is_some() || self.declines_left > 0 && len < FRAME {
            return span;
        }
        // What is idle may be what stands between the process and a limit of the system's.
        self.sweep(true);
        let span = self.try_take_new(kind, len, is_sparse);
        self.spans[kind].release_empty_chunks(&mut self.frames);
        span
    }

    /// Under `RLIMIT_AS`, room to spare in a chunk would be taken from the rest of the program.
    fn may_reserve(&mut self) -> bool {
        self.declines_left = match self.declines_left {
            0 | 1 if memory::address_space_is_limited() => DECLINES_TO_GROW,
            left => left.saturating_sub(1),
        };
        self.declines_left == 0
    }

    fn try_take_new(&mut self, kind: Kind, len: usize, is_sparse: bool) -> Option<Range> {
        let place = if is_sparse { Spans::place_apart } else { Spans::place };
        let span = place(&self.spans[kind], len).or_else(|| {
            if !self.may_reserve() {
                return None;
            }
            self.spans[kind].grow(len, &mut self.frames)?;
            place(&self.spans[kind], len)
        })?;
        // SAFETY: a place lies in chunks of its kind, which are whole frames.
        if !unsafe { self.frames.commit(&outward(&span, FRAME)) } {
            return None;
        }
        if !is_sparse {
            self.move_idle_frames_to(kind, &span)?;
        }
        if self.spans[kind].take_place(&span) {
            self.sparse.watch(&span);
        }
        Some(span)
    }

    /// Moving a frame takes microseconds. Purging it and faulting another in takes a millisecond.
    /// `None` if the place can no longer be used.
    fn move_idle_frames_to(&mut self, kind: Kind, span: &Range) -> Option<()> {
        let idle_frames = |from: Kind| self.spans[from].idle_frames().map(move |it| (from, it));
        let sources = KINDS.into_iter().flat_map(idle_frames);
        let sources = sources.filter(|(_, frame)| overlap(frame, span).is_empty());
        let moves: Vec<_> = self.spans[kind].absent_frames(span).zip(sources).collect();
        for (target, (from, source)) in moves {
            if !self.frames.can_move() {
                break;
            }
            // SAFETY: both frames are free and committed.
            match unsafe { self.frames.move_pages(&source, &target) } {
                Ok(()) => {
                    self.spans[from].vacate(&source, &mut self.frames);
                    self.spans[kind].fill(&target);
                }
                Err(MoveError::Unsupported) => break,
                Err(MoveError::TargetLost) => {
                    self.spans[kind].abandon(&target);
                    return None;
                }
            }
        }
        Some(())
    }
}

/// Shrinking.
impl Store {
    /// The bytes of every page that may be resident.
    pub(super) fn held_bytes(&self) -> usize {
        self.spans.0.iter().map(Spans::held_bytes).sum::<usize>() - self.slabs.purged_bytes()
    }

    /// The bytes of the pages that a block, or a tag, is on.
    fn used_bytes(&mut self) -> usize {
        self.retire_recent();
        let idle = self.spans.0.iter().map(Spans::idle_bytes).sum::<usize>();
        self.held_bytes() - idle - self.slabs.idle_bytes()
    }

    /// Purges idle pages that `headroom` more bytes in use would not need.
    pub(super) fn shrink_to_headroom(&mut self, headroom: usize) {
        let most = self.used_bytes().saturating_add(headroom);
        self.peak = self.peak.min(most);
        self.keep_bound();
    }

    /// Purges `bytes` of idle pages, if there are so many.
    pub(super) fn shrink_by(&mut self, bytes: usize) {
        self.retire_recent();
        self.purge_spans_down_to(self.held_bytes().saturating_sub(bytes));
        self.lower_peak();
    }

    /// A sweep on the clock. While the program works through memory on the scale of what is idle,
    /// it may be in a long step that will need those pages again, so sweeps come further apart.
    pub(super) fn tick(&mut self) -> bool {
        let taken = mem::take(&mut self.taken);
        let is_busy = taken > (self.held_bytes() - self.used_bytes()) / 4;
        if is_busy && self.sweeps_put_off < MOST_SWEEPS_PUT_OFF {
            self.sweeps_put_off += 1;
            return true;
        }
        let is_overdue = mem::take(&mut self.sweeps_put_off) > 0;
        self.sweep(is_overdue && taken == 0)
    }

    /// Purges what has stayed idle since the last sweep, or `everything` that is idle.
    /// Says whether there is more for a later sweep.
    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        self.retire_recent();
        let mut idle_remains = self.slabs.sweep(everything);
        for spans in &mut self.spans.0 {
            idle_remains |= spans.sweep(everything, &mut self.frames);
        }
        self.lower_peak();
        idle_remains
    }

    #[inline]
    fn keep_bound(&mut self) {
        self.peak = self.peak.max(self.used_bytes());
        let bound = self.peak + slack(self.peak);
        if self.held_bytes() > bound && !self.purge_spans_down_to(bound) {
            self.slabs.sweep(true);
        }
    }

    /// Says whether it got there. The longest runs go first, since they take the fewest calls.
    #[cold]
    fn purge_spans_down_to(&mut self, bound: usize) -> bool {
        while let Some(excess @ 1..) = self.held_bytes().checked_sub(bound) {
            let longest = KINDS.into_iter().max_by_key(|&kind| self.spans[kind].purgeable_len());
            if !longest.is_some_and(|it| self.spans[it].purge_longest(excess, &mut self.frames)) {
                return false;
            }
        }
        true
    }

    fn lower_peak(&mut self) {
        self.peak = self.peak.min(self.held_bytes());
    }
}
