//! Moves a block, and keeps the books on it. The lock is let go for the transfer.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::forecast::Use;
use super::job::Totals;
use super::moves::{self, Backing, Moved, Stay, Way};
use super::spares::Spare;
use super::state::{Locked, PROGRESS, Pager, lock};
use super::table::{Block, Origin, State};
use crate::budget::Refusal;

impl Locked {
    /// The block must not be moving. While a `fork` is waiting, it stays.
    pub fn move_out(&mut self, start: usize) -> Result<(), Stay> {
        let Some(block) = self.table.get(start).filter(|_| !self.is_forking) else {
            return Err(Stay::InUse);
        };
        let (pages, backing, before) = (block.pages.clone(), block.backing.clone(), block.state);
        let is_own = block.origin == Origin::Own && !block.is_inherited && block.missing == 0;
        let named = block.groups.iter().find(|it| it.is_open()).and_then(|it| it.folder.clone());
        let folder = named.or_else(|| self.job?.0.folder());
        let mut missing = 0;
        self.table.change(start, |block| {
            (block.state, missing) = (State::Leaving, std::mem::take(&mut block.missing));
        });
        let extent = |pager: &mut Pager| pager.files.take(folder.as_deref(), pages.len());
        // SAFETY: its state keeps it from being freed or moved by another thread, and holds `fork`
        // back.
        let outcome = unsafe {
            match self.is_held {
                true => moves::move_out(&pages, &backing, is_own, || extent(self)),
                false => self
                    .unlocked(|| moves::move_out(&pages, &backing, is_own, || extent(&mut lock()))),
            }
        };
        let freed = self.table.change(start, |block| {
            let Ok(Moved { backing, .. }) = &outcome else {
                (block.state, block.missing) = (before, missing);
                return 0;
            };
            (block.state, block.backing, block.is_inherited) = (State::Out, backing.clone(), false);
            // Only an arena that spills stops paying. For any other, a tensor counts wherever it
            // is.
            let open = || block.groups.iter().filter(|it| it.is_open());
            if let Some(charge) = block.charge.as_mut().filter(|_| open().next().is_some())
                && charge.suspend()
            {
                open().for_each(|group| _ = group.moved.fetch_add(charge.bytes(), Relaxed));
            }
            std::mem::take(&mut block.counted)
        });
        self.count(|totals| &totals.moved_out, freed.unwrap_or(0));
        self.count(|totals| &totals.written, outcome.as_ref().map_or(0, |it| it.written));
        if let Ok(Moved { spare: Some(start), .. }) = outcome {
            // SAFETY: the move has handed them over.
            unsafe { self.spares.add(Spare { start, len: pages.len(), missing: 0 }) };
            self.fit_spares();
        }
        if let Err(Stay::Failed(_)) = outcome {
            self.failed_at = Some(Instant::now());
        }
        self.report();
        PROGRESS.ring();
        outcome.map(drop)
    }

    /// Has a block that is out count in its arena again, as it must before it comes in.
    pub fn resume_charge(&mut self, start: usize) -> Result<(), Refusal> {
        let resumed =
            self.table.change(start, |it| it.charge.as_mut().map(|charge| charge.resume()));
        resumed.flatten().unwrap_or(Ok(()))
    }

    /// The block must be out, and have room. While a `fork` is waiting, it stays.
    pub fn bring_in(&mut self, start: usize, purpose: Use) {
        let Some(block) = self.table.get(start).filter(|_| !self.is_forking) else { return };
        let (len, strays) = (block.pages.len(), block.counted);
        // One that lasts for less than a pass is about to be freed, and new memory can then be
        // reused.
        let is_lasting = purpose == Use::Read && !self.forecast.is_of_this_pass(&block.history);
        // A copy beside the pages that are here already would take their room twice.
        let way = match block.backing {
            Backing::MappedFile => Way::Map,
            _ if is_lasting || strays > len / 8 => Way::Map,
            _ => Way::Read,
        };
        if let Backing::Extent(_) = block.backing {
            self.count(|totals| &totals.read, len - strays);
        }
        self.transfer_in(start, way, len);
    }

    /// For a block that is in as a mapping, and about to be written to. It needs room for a copy.
    pub fn copy_in(&mut self, start: usize) {
        let is_ready = |block: &&Block| block.state == State::In && !self.is_forking;
        if let Some(block) = self.table.get(start).filter(is_ready) {
            self.transfer_in(start, Way::Copy, 2 * block.pages.len());
        }
    }

    /// The block counts for this many bytes while it moves.
    fn transfer_in(&mut self, start: usize, way: Way, counted: usize) {
        let entering = self.table.change(start, |block| {
            (block.state, block.counted) = (State::Entering, counted);
            (block.pages.clone(), block.backing.clone())
        });
        let Some((pages, backing)) = entering else { return };
        let spare =
            (way != Way::Map).then(|| self.spares.take(pages.len())).flatten().map(|it| it.start);
        self.fit_spares();
        self.report();
        // SAFETY: as in `move_out`, and the spare is no longer listed.
        let new = self.unlocked(|| unsafe { moves::bring_in(&pages, &backing, way, spare) });
        self.table
            .change(start, |it| (it.state, it.backing, it.counted) = (State::In, new, pages.len()));
        PROGRESS.ring();
    }
}

impl Pager {
    /// Adds to one of the job's totals.
    pub fn count(&self, total: impl Fn(&Totals) -> &AtomicU64, amount: usize) {
        if let Some((job, _)) = self.job.filter(|_| self.limit().is_some()) {
            total(&job.totals).fetch_add(amount as u64, Relaxed);
        }
    }

    pub fn count_wait(&self, since: Instant) {
        self.count(|totals| &totals.waited_nanoseconds, since.elapsed().as_nanos() as usize);
    }
}
