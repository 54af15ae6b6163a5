//! Hides the waiting: background threads write blocks out before their room is needed, and read
//! them in before their operator runs.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::forecast::Use;
use super::guard;
use super::room::Scope;
use super::state::{Pager, WORKERS, lock};
use super::table::Block;
use crate::os::process::spawn_background;
use crate::thresholds::{HORIZON_PERCENT, LEAD_SHARE, PAGING_THREADS, RESERVE_SHARE};

enum Task {
    Read(usize, Use),
    Write(usize),
}

impl Pager {
    /// Call it when the room or the forecast has changed.
    pub fn work_ahead(&mut self) {
        if self.next_task().is_none() {
            return;
        }
        while self.workers < PAGING_THREADS && spawn_background(c"torcharena-page", work) {
            self.workers += 1;
        }
        WORKERS.ring();
    }

    fn next_task(&self) -> Option<Task> {
        if self.is_forking {
            return None;
        }
        let read =
            || self.to_read().and_then(|it| Some(Task::Read(it.pages.start, it.history.expected?)));
        read().or_else(|| self.to_write().map(|block| Task::Write(block.pages.start)))
    }

    /// How far ahead blocks are read. Nothing that is due sooner is written.
    fn horizon(&self) -> u64 {
        let least = self.scopes().map(|scope| self.room(&scope).capacity).min();
        (least.unwrap_or(self.peak) / 100 * HORIZON_PERCENT) as u64
    }

    fn to_read(&self) -> Option<&Block> {
        if self.table.sums().extents == 0 && self.overflowed_at.is_none() {
            return None;
        }
        let (now, horizon) = (self.forecast.now(), self.horizon());
        let block = self.table.awaited(now.saturating_sub(horizon / 4)..now + horizon).next()?;
        let room = self.room_for(block);
        let wanted: usize =
            block.groups.iter().filter(|it| it.is_open()).map(|it| it.wanted.load(Relaxed)).sum();
        let free = (room.free - wanted as isize).min(self.free_after_promises());
        (free >= (block.pages.len() - block.counted + room.capacity / RESERVE_SHARE) as isize)
            .then_some(block)
    }

    fn to_write(&self) -> Option<&Block> {
        if self.has_just_failed() {
            return None;
        }
        if self.table.sums().inherited > 0 && self.job.is_some_and(|it| it.0.has_paged()) {
            let mut blocks = self.table.furthest(self.forecast.now()).map(|it| it.1);
            if let Some(block) = blocks.find(|it| it.is_inherited && !guard::is_in_use(&it.pages)) {
                return Some(block);
            }
        }
        let mut short = self.scopes().filter(|scope| self.is_short_of_lead(scope));
        short
            .find_map(|scope| self.victim(&scope).filter(|it| it.0 > self.horizon()))
            .map(|it| it.1)
    }

    /// Work that fits its limit moves nothing, however close it comes.
    fn is_short_of_lead(&self, scope: &Scope) -> bool {
        let (room, sums) = (self.room(scope), self.table.sums());
        let mut lead = room.capacity / LEAD_SHARE;
        let free = match scope {
            Scope::Arena(group) if group.moved.load(Relaxed) > 0 => room.free,
            Scope::Job if self.overflows() => {
                // So that the members which have the most give way first.
                let others = self.gauge.others;
                if sums.counted * others.members < others.movable {
                    lead /= 2;
                }
                self.free_after_promises()
            }
            _ => return false,
        };
        free + (sums.leaving as isize) < lead as isize
    }

    /// Whether the job has lately had more blocks than room.
    fn overflows(&self) -> bool {
        let lately = 2 * self.forecast.period().max(self.peak as u64);
        self.overflowed_at.is_some_and(|then| self.forecast.now() - then <= lately)
    }

    pub fn note_overflow(&mut self) {
        if self.job.is_some_and(|it| it.0.has_paged())
            && self.table.sums().out as isize > self.room(&Scope::Job).free
        {
            self.overflowed_at = Some(self.forecast.now());
        }
    }
}

fn work() {
    let mut pager = lock();
    while pager.has_watcher {
        let has_moved = match pager.next_task() {
            Some(Task::Read(start, purpose)) => {
                pager.resume_charge(start).map(|()| pager.bring_in(start, purpose)).is_ok()
            }
            Some(Task::Write(start)) => pager.move_out(start).is_ok(),
            None => false,
        };
        match has_moved {
            true => pager.work_ahead(),
            false => pager.wait(&WORKERS, Duration::from_secs(1)),
        }
    }
    pager.workers -= 1;
}
