//! Makes room for a thread that is waiting for it, or says why there is none.

use std::time::{Duration, Instant};
use std::{process, thread};

use super::guard;
use super::moves::Stay;
use super::room::{Scope, margin};
use super::running;
use super::state::{Locked, PROGRESS, Pager, WATCHER};
use super::table::Block;
use crate::budget::Bytes;
use crate::pool;
use crate::thresholds::{
    FRESH_MEASUREMENT, PATIENCE_FOR_PROCESSES, PATIENCE_FOR_THREADS, PATIENCE_FOR_TURNOVER,
};

const A_MOMENT: Duration = Duration::from_millis(5);

impl Pager {
    /// The block that is furthest from its next use, with that distance.
    pub fn victim(&self, scope: &Scope) -> Option<(u64, &Block)> {
        self.victims(scope).next()
    }

    pub fn victims<'a>(&'a self, scope: &Scope) -> impl Iterator<Item = (u64, &'a Block)> {
        let blocks = self.table.furthest(self.forecast.now());
        blocks.filter(|(_, block)| scope.has(block) && !guard::is_in_use(&block.pages))
    }

    /// The bytes that this thread's operators have pinned.
    pub fn pinned_here(&self) -> usize {
        let block = |(start, id)| self.table.get(start).filter(|block| block.id == id);
        running::pins().into_iter().filter_map(block).map(|block| block.pages.len()).sum()
    }

    fn refusal(&self, need: usize) -> String {
        let (limit, fixed) = (self.limit().unwrap_or(0), self.unmovable());
        let who = running::outermost_name().unwrap_or_else(|| "A new tensor".into());
        format!(
            "The job is out of memory. {who} needs {} at once, and the memory limit of {} leaves {} for \
             tensors. Python, libraries, small tensors and all else that cannot move take {}. It \
             would take a limit of at least {}. (DefaultCPUAllocator: can't allocate memory.)",
            Bytes(need),
            Bytes(limit),
            Bytes(self.room(&Scope::Job).capacity),
            Bytes(fixed),
            Bytes(least_limit(need.saturating_add(fixed))),
        )
    }
}

/// The least limit that has room for this many bytes.
pub fn least_limit(bytes: usize) -> usize {
    bytes.saturating_add(margin(bytes.saturating_add(2 * margin(bytes))))
}

impl Locked {
    /// Takes one step towards freeing `lacking` bytes, and says `false` if none is left to take.
    /// Until `deadline`, it would rather wait for another thread's operator than take its blocks.
    pub fn relieve(
        &mut self,
        scope: &Scope,
        lacking: usize,
        deadline: Instant,
    ) -> Result<bool, String> {
        let (sums, is_patient) = (self.table.sums(), Instant::now() < deadline);
        let victim = self.victim(scope).map(|it| it.1.pages.start);
        if self.is_forking || sums.leaving >= lacking.max(1) || victim.is_none() && sums.moving > 0
        {
            self.wait(&PROGRESS, A_MOMENT);
            return Ok(true);
        }
        let anothers = || {
            let is_held = |it: &&Block| {
                it.counted > 0 && scope.has(it) && !running::has((it.pages.start, it.id))
            };
            self.table.blocks().filter(is_held)
        };
        if victim.is_none() && is_patient && self.queued == 0 && anothers().next().is_some() {
            self.wait(&PROGRESS, A_MOMENT);
            return Ok(true);
        }
        let last_resort =
            || anothers().find(|it| !guard::is_in_use(&it.pages)).map(|it| it.pages.start);
        let Some(start) = victim.or_else(last_resort) else { return Ok(false) };
        match self.move_out(start) {
            Ok(()) | Err(Stay::InUse) => Ok(true),
            Err(Stay::Failed(cause)) => Err(cause),
        }
    }

    /// Sees to it that the job has room for `bytes` more, which the caller must take before it
    /// unlocks. `pinned` says how much else its operator needs.
    pub fn make_room(
        &mut self,
        bytes: usize,
        pinned: impl Fn(&Pager) -> usize,
    ) -> Result<(), String> {
        if self.limit().is_none() {
            return Ok(());
        }
        let start = Instant::now();
        if self.claimed > 0 {
            self.queued += 1;
            self.wait_while(|pager| pager.claimed > 0);
            self.queued -= 1;
        }
        self.claimed = bytes;
        if start.saturating_duration_since(self.gauge.at) > FRESH_MEASUREMENT {
            self.measure()
        } else {
            self.report()
        }
        let mut outcome = Ok(());
        if self.room(&Scope::Job).free < 0 {
            outcome = self.free_for_claim(pinned(self).saturating_add(bytes));
            self.count_wait(start);
            WATCHER.ring();
        }
        self.fit_spares();
        self.claimed = 0;
        PROGRESS.ring();
        outcome
    }

    fn free_for_claim(&mut self, need: usize) -> Result<(), String> {
        let (start, mut has_looked_closely) = (Instant::now(), false);
        loop {
            self.measure();
            let room = self.room(&Scope::Job);
            if room.free >= 0 {
                return Ok(());
            }
            self.spares.release(usize::MAX);
            if need <= room.capacity {
                self.overflowed_at = Some(self.forecast.now());
                let deadline = start + PATIENCE_FOR_THREADS;
                let has_helped = self.relieve(&Scope::Job, room.free.unsigned_abs(), deadline);
                if has_helped.map_err(|cause| self.failure(&cause))? || self.wait_for_others(start)
                {
                    continue;
                }
            }
            if has_looked_closely {
                return Err(self.refusal(need));
            }
            has_looked_closely = self.look_closely() || start.elapsed() > PATIENCE_FOR_TURNOVER;
        }
    }

    /// Frees what is idle, and finds out all that the running figures may have wrong. Says
    /// `false` if processes came or went meanwhile, so that they may still be.
    pub fn look_closely(&mut self) -> bool {
        let (job, mut is_steady) = (self.job, true);
        self.unlocked(|| {
            pool::trim();
            is_steady = job.is_none_or(|(job, _)| job.sample_steadily());
        });
        self.drop_data_pages();
        self.survey();
        is_steady
    }

    /// The other members see our claim, and make room. Says `false` once there is no point in
    /// waiting.
    fn wait_for_others(&mut self, since: Instant) -> bool {
        let others = self.gauge.others;
        if others.movable == 0 || since.elapsed() > PATIENCE_FOR_PROCESSES {
            return false;
        }
        self.wait(&PROGRESS, A_MOMENT);
        // Each steps back at other moments, or two members' claims could block each other for good.
        let turn = since.elapsed().as_millis() as u32 / 100 + 1;
        if turn.wrapping_mul(process::id()).wrapping_mul(0x9e37_79b9) >> 30 == 0 {
            let claimed = std::mem::replace(&mut self.claimed, 1);
            self.report();
            self.unlocked(|| thread::sleep(10 * A_MOMENT));
            self.claimed = claimed;
        }
        true
    }

    fn failure(&self, cause: &str) -> String {
        let limit = Bytes(self.limit().unwrap_or(0));
        format!(
            "The job is out of memory. It has reached its memory limit of {limit}, and could not move a \
             tensor to disk: {cause} No tensor was lost."
        )
    }
}
