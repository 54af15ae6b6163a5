//! Runs of whole pages in one reservation: best fit, coalescing, and ageing of idle pages.

use std::collections::{BTreeMap, BTreeSet};

use crate::os::memory::{self, HUGE_PAGE};
use crate::os::valgrind;

pub(super) const PAGE: usize = 4096;
/// How many freed spans stay uncoalesced, in the hope of a request for the same size.
const RECENT: usize = 8;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Page {
    /// Free, and the operating system has it.
    Absent,
    Used,
    /// Freed since the last sweep.
    Idle,
    /// Free for a whole period between sweeps.
    Stale,
}

#[derive(Clone, Copy)]
struct Span {
    first: u32,
    count: u32,
}

impl Span {
    fn range(self) -> std::ops::Range<usize> {
        self.first as usize..(self.first + self.count) as usize
    }
}

pub(super) struct Spans {
    base: usize,
    capacity: usize,
    /// One entry for each committed page.
    pages: Vec<Page>,
    by_size: BTreeSet<(u32, u32)>,
    by_first: BTreeMap<u32, u32>,
    recent: Vec<Span>,
    resident: usize,
}

impl Spans {
    /// # Safety
    /// The `len` bytes at `base` must be a reservation that nothing else uses.
    pub(super) const unsafe fn new(base: usize, len: usize) -> Self {
        Self {
            base,
            capacity: len / PAGE,
            pages: Vec::new(),
            by_size: BTreeSet::new(),
            by_first: BTreeMap::new(),
            recent: Vec::new(),
            resident: 0,
        }
    }

    #[cfg(extension)]
    pub(super) fn resident_bytes(&self) -> usize {
        self.resident * PAGE
    }

    #[inline]
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        let count = u32::try_from(bytes.div_ceil(PAGE)).ok()?;
        // The block freed last is the one most likely to be in the CPU's caches.
        let span = match self.recent.iter().rposition(|span| span.count == count) {
            Some(position) => self.recent.remove(position),
            None => self.best_fit(count)?,
        };
        Some(self.base + span.first as usize * PAGE)
    }

    #[inline]
    pub(super) fn give(&mut self, address: usize, bytes: usize) {
        debug_assert!(address >= self.base && address.is_multiple_of(PAGE));
        if self.recent.len() == RECENT {
            let oldest = self.recent.remove(0);
            self.retire(oldest);
        }
        let first = ((address - self.base) / PAGE) as u32;
        self.recent.push(Span { first, count: bytes.div_ceil(PAGE) as u32 });
    }

    /// Purges what stayed free since the last sweep, or `everything` that is free.
    /// Says whether free pages remain resident.
    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        self.retire_recent();
        let mut idle_remains = false;
        for (&first, &count) in &self.by_first {
            let mut address = self.base + first as usize * PAGE;
            let spared = |page: &Page| !everything && *page == Page::Idle;
            let pages = &mut self.pages[Span { first, count }.range()];
            for run in pages.chunk_by_mut(|a, b| spared(a) == spared(b)) {
                let present = run.iter().filter(|page| **page != Page::Absent).count();
                if spared(&run[0]) {
                    run.fill(Page::Stale);
                    idle_remains = true;
                } else if present > 0 {
                    // Absent neighbours go too: a huge page brings them in unasked.
                    // SAFETY: the run is free and lies in this reservation.
                    unsafe { memory::purge(address, run.len() * PAGE) };
                    run.fill(Page::Absent);
                    self.resident -= present;
                }
                address += run.len() * PAGE;
            }
        }
        idle_remains
    }

    fn best_fit(&mut self, count: u32) -> Option<Span> {
        self.retire_recent();
        if self.by_size.last().is_none_or(|&(largest, _)| largest < count) {
            self.grow(count as usize)?;
        }
        let &(found, first) = self.by_size.range((count, 0)..).next()?;
        self.unlist(first, found);
        if found > count {
            self.list(first + count, found - count);
        }
        let span = Span { first, count };
        let pages = &mut self.pages[span.range()];
        self.resident += pages.iter().filter(|page| **page == Page::Absent).count();
        pages.fill(Page::Used);
        Some(span)
    }

    #[cold]
    fn grow(&mut self, count: usize) -> Option<()> {
        let end = self.pages.len();
        let free_tail = match self.by_first.last_key_value() {
            Some((&first, &free)) if (first + free) as usize == end => free as usize,
            _ => 0,
        };
        let added = (count - free_tail).next_multiple_of(HUGE_PAGE / PAGE);
        let start = self.base + end * PAGE;
        // SAFETY: the first condition keeps the range inside the reservation.
        if end + added > self.capacity || !unsafe { memory::commit(start, added * PAGE) } {
            return None;
        }
        valgrind::forbid(start, added * PAGE);
        self.pages.resize(end + added, Page::Absent);
        self.coalesce(Span { first: end as u32, count: added as u32 });
        Some(())
    }

    fn retire_recent(&mut self) {
        while let Some(span) = self.recent.pop() {
            self.retire(span);
        }
    }

    fn retire(&mut self, span: Span) {
        let pages = &mut self.pages[span.range()];
        debug_assert!(pages.iter().all(|page| *page == Page::Used));
        pages.fill(Page::Idle);
        self.coalesce(span);
    }

    fn coalesce(&mut self, Span { mut first, mut count }: Span) {
        if let Some(&after) = self.by_first.get(&(first + count)) {
            self.unlist(first + count, after);
            count += after;
        }
        if let Some((&start, &before)) = self.by_first.range(..first).next_back()
            && start + before == first
        {
            self.unlist(start, before);
            (first, count) = (start, count + before);
        }
        self.list(first, count);
    }

    fn list(&mut self, first: u32, count: u32) {
        self.by_first.insert(first, count);
        self.by_size.insert((count, first));
    }

    fn unlist(&mut self, first: u32, count: u32) {
        self.by_first.remove(&first);
        self.by_size.remove(&(count, first));
    }
}
