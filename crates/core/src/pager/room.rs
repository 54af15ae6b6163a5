//! How much room a limit leaves for blocks.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::group::Group;
use super::published;
use super::state::Pager;
use super::table::{Block, State};
use crate::os::pages::PageMap;
use crate::os::{memory, resident};
use crate::thresholds::{MALLOC_PROMISE, MARGIN_SHARE, SMALLEST_MARGIN, SPARE_SHARE};

/// A limit that is kept by paging.
#[derive(Clone)]
pub enum Scope {
    Job,
    Arena(Arc<Group>),
}

#[derive(Clone, Copy)]
pub struct Room {
    /// Below zero, that much has to go. Spare blocks are not counted, since they can go at once.
    pub free: isize,
    /// What would be free if every block that can move did.
    pub capacity: usize,
}

impl Scope {
    pub fn has(&self, block: &Block) -> bool {
        match self {
            Self::Job => true,
            Self::Arena(group) => block.groups.iter().any(|it| Arc::ptr_eq(it, group)),
        }
    }
}

impl Room {
    const ENDLESS: Self = Self { free: isize::MAX / 2, capacity: usize::MAX / 4 };
}

/// What is kept free for growth that is only seen afterwards.
pub fn margin(limit: usize) -> usize {
    (limit / MARGIN_SHARE).max(SMALLEST_MARGIN)
}

impl Pager {
    pub fn scopes(&self) -> impl Iterator<Item = Scope> {
        let arenas = self.groups.iter().cloned().map(Scope::Arena);
        self.limit().map(|_| Scope::Job).into_iter().chain(arenas)
    }

    /// The least of those of the limits that apply to a block.
    pub fn room_for(&self, block: &Block) -> Room {
        let arenas = block.groups.iter().filter(|it| it.is_open()).cloned().map(Scope::Arena);
        arenas.map(|scope| self.room(&scope)).fold(self.room(&Scope::Job), |a, b| Room {
            free: a.free.min(b.free),
            capacity: a.capacity.min(b.capacity),
        })
    }

    pub fn room(&self, scope: &Scope) -> Room {
        let sums = self.table.sums();
        match (scope, self.limit()) {
            (Scope::Arena(group), _) => {
                let capacity = group.ceiling.load(Relaxed).min(self.share_of_auto(group));
                let capacity = capacity.min(Room::ENDLESS.capacity);
                let strays = if self.limit().is_some() { 0 } else { sums.stray };
                let taken = group.live.load(Relaxed) + strays;
                Room { free: capacity as isize - taken as isize, capacity }
            }
            (Scope::Job, None) => Room::ENDLESS,
            (Scope::Job, Some(limit)) => {
                let capacity = (limit.min(Room::ENDLESS.capacity) as isize)
                    - (margin(limit) + self.unmovable()) as isize;
                let others = self.gauge.others;
                let taken = sums.counted + self.claimed + others.movable + others.inherited;
                Room { free: capacity - taken as isize, capacity: capacity.max(0) as usize }
            }
        }
    }

    /// The job's bytes that are in no block of any member.
    pub fn unmovable(&self) -> usize {
        let others = self.gauge.others;
        (self.gauge.fixed + others.used).saturating_sub(others.discount + others.movable)
    }

    /// The job's free bytes, less what `malloc` has lately been asked for.
    pub fn free_after_promises(&self) -> isize {
        self.room(&Scope::Job).free
            - self.gauge.promised.0.saturating_sub(self.gauge.fixed) as isize
    }

    /// Reads the process's size, and exchanges figures with the rest of the job.
    pub fn measure(&mut self) {
        self.recount();
        let (sums, now) = (self.table.sums(), Instant::now());
        if let Some(total) = resident::total() {
            let blocks = sums.counted - sums.missing + self.spares.bytes - self.spares.missing;
            // Any part of a block that is moving may be resident.
            let least = total.saturating_sub(blocks);
            let most = (total + sums.moving).saturating_sub(blocks).max(least);
            self.gauge.fixed = self.gauge.fixed.clamp(least, most);
        }
        let gauge = &mut self.gauge;
        (gauge.at, gauge.surveyed) = (now, gauge.surveyed.min(gauge.fixed));
        let request = published::MALLOC_REQUEST.swap(0, Relaxed);
        if request > 0 && gauge.fixed + request >= gauge.promised.0
            || now - gauge.promised.1 > MALLOC_PROMISE
        {
            gauge.promised = (if request > 0 { gauge.fixed + request } else { 0 }, now);
        }
        self.report();
    }

    /// Tells the others first, so that two members cannot both take the same room.
    pub fn report(&mut self) {
        let Some((job, member)) = self.job else { return };
        let sums = self.table.sums();
        let movable = sums.counted + self.spares.bytes + self.claimed;
        member.report(self.gauge.fixed + movable, movable, sums.inherited);
        self.gauge.others = job.others(member);
        published::MALLOC_ROOM
            .store(self.room(&Scope::Job).free - self.spares.bytes as isize, Relaxed);
    }

    /// Gives back the spare blocks that there is no room for, or that would raise the peak by much.
    pub fn fit_spares(&mut self) {
        let in_use = self.table.sums().counted + self.claimed;
        let under_peak = (self.peak + self.peak / SPARE_SHARE).saturating_sub(in_use);
        let free = self.free_after_promises().min(self.least_free_under_auto());
        let excess = self.spares.bytes as isize - free.min(under_peak as isize);
        if excess > 0 && self.spares.release(excess as usize) {
            self.report();
        }
    }

    /// Finds the pages that have come back with no operator to announce them.
    pub fn survey(&mut self) {
        let Ok(map) = PageMap::open() else { return };
        let out = self.table.blocks().filter(|block| block.state == State::Out);
        let present =
            |it: &Block| Some((it.pages.start, it.counted, map.present_bytes(&it.pages).ok()?));
        let changed: Vec<_> = out.filter_map(present).filter(|it| it.1 != it.2).collect();
        for (start, before, bytes) in changed {
            self.table.change(start, |block| {
                block.counted = bytes;
                if bytes > before {
                    self.forecast.note_touch(&mut block.history, bytes - before);
                }
            });
        }
        self.measure();
        self.gauge.surveyed = self.gauge.fixed;
    }

    fn recount(&mut self) {
        self.spares.recount();
        let missing = |it: &Block| it.pages.len() - memory::resident_bytes(it.pages.clone());
        let changed = self.table.unfilled().map(|it| (it.pages.start, it.missing, missing(it)));
        for (start, _, missing) in changed.filter(|it| it.1 != it.2).collect::<Vec<_>>() {
            self.table.change(start, |block| block.missing = missing);
        }
    }
}
