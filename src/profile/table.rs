//! One device's live blocks by source, now and at the peak.
//!
//! A new peak copies nothing. It only notes its time, and a row sets its figures aside just before
//! it first changes after that. So every operation takes constant time.

use std::ops::{AddAssign, SubAssign};

use rustc_hash::FxHashMap;

use super::source::{ModuleName, Role, Source};
use super::tracks::Tracks;

#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(crate) struct Sum {
    pub(crate) bytes: usize,
    pub(crate) count: usize,
}

/// Valid until the block is removed.
pub(crate) type BlockId = usize;

#[derive(Default)]
pub(crate) struct Table {
    blocks: Vec<Option<Block>>,
    vacant: Vec<BlockId>,
    rows: FxHashMap<Source, Row>,
    prune_at: usize,
    live: usize,
    peak: usize,
    /// Time is counted in allocations.
    clock: u64,
    peak_time: u64,
    tracks: Option<Tracks>,
}

struct Block {
    source: Source,
    bytes: usize,
    birth_time: u64,
}

#[derive(Default)]
struct Row {
    live: Sum,
    /// Its figures at `peak_time`. If the table has had a later peak, `live` has those for that.
    at_peak: Sum,
    peak_time: u64,
}

impl Table {
    pub(crate) fn new(tracks: Option<Tracks>) -> Self {
        Self { tracks, ..Self::default() }
    }

    pub(crate) fn add(&mut self, source: Source, bytes: usize) -> BlockId {
        if self.rows.len() >= self.prune_at {
            self.prune();
        }
        self.row(&source).live += Sum::one(bytes);
        if let Some(tracks) = &mut self.tracks {
            tracks.add(&source.place, bytes);
        }
        self.clock += 1;
        self.live += bytes;
        if self.live > self.peak {
            (self.peak, self.peak_time) = (self.live, self.clock);
        }
        let block = Some(Block { source, bytes, birth_time: self.clock });
        let id = self.vacant.pop().unwrap_or(self.blocks.len());
        match self.blocks.get_mut(id) {
            Some(place) => *place = block,
            None => self.blocks.push(block),
        }
        id
    }

    pub(crate) fn remove(&mut self, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id).and_then(Option::take) else { return };
        self.vacant.push(id);
        self.row(&block.source).live -= Sum::one(block.bytes);
        if let Some(tracks) = &mut self.tracks {
            tracks.remove(&block.source.place, block.bytes);
        }
        self.live -= block.bytes;
    }

    pub(crate) fn role_of(&self, id: BlockId) -> Option<Role> {
        Some(self.blocks.get(id)?.as_ref()?.source.role)
    }

    /// What a block is for is learnt after its birth. That also corrects a peak that it was part of.
    pub(crate) fn label(&mut self, id: BlockId, role: Role, module: Option<&ModuleName>) {
        let Some(Some(block)) = self.blocks.get_mut(id) else { return };
        let is_renamed = |module: &&ModuleName| {
            block.source.module.as_ref().and_then(ModuleName::get) != module.get()
        };
        let module = module.filter(is_renamed);
        if role <= block.source.role && module.is_none() {
            return;
        }
        let old = block.source.clone();
        block.source.role = role.max(old.role);
        block.source.module = module.or(old.module.as_ref()).cloned();
        let (new, live) = (block.source.clone(), Sum::one(block.bytes));
        let at_peak = if block.birth_time <= self.peak_time { live } else { Sum::default() };
        let row = self.row(&old);
        row.live -= live;
        row.at_peak -= at_peak;
        let row = self.row(&new);
        row.live += live;
        row.at_peak += at_peak;
    }

    pub(crate) fn live(&self) -> impl Iterator<Item = (&Source, Sum)> {
        self.rows.iter().map(|(source, row)| (source, row.live)).filter(|it| it.1.count > 0)
    }

    pub(crate) fn at_peak(&self) -> impl Iterator<Item = (&Source, Sum)> {
        let rows = self.rows.iter().map(|(source, row)| (source, row.at(self.peak_time)));
        rows.filter(|it| it.1.count > 0)
    }

    pub(crate) fn tracks(&self) -> Option<&Tracks> {
        self.tracks.as_ref()
    }

    /// The block is over, so its history is.
    pub(crate) fn stop_tracks(&mut self) {
        if let Some(tracks) = &mut self.tracks {
            tracks.stop();
        }
    }

    /// A row that is about to change.
    fn row(&mut self, source: &Source) -> &mut Row {
        let row = self.rows.entry(source.clone()).or_default();
        (row.at_peak, row.peak_time) = (row.at(self.peak_time), self.peak_time);
        row
    }

    /// A program that makes code or modules as it runs has no end of sources.
    #[cold]
    fn prune(&mut self) {
        self.rows.retain(|_, row| row.live.count + row.at(self.peak_time).count > 0);
        self.prune_at = 2 * self.rows.len() + 1024;
    }

    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        self.rows.len() + self.blocks.len()
    }
}

impl Row {
    fn at(&self, peak_time: u64) -> Sum {
        if self.peak_time == peak_time { self.at_peak } else { self.live }
    }
}

impl Sum {
    pub(crate) fn one(bytes: usize) -> Self {
        Self { bytes, count: 1 }
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.count += other.count;
    }
}

impl SubAssign for Sum {
    fn sub_assign(&mut self, other: Self) {
        self.bytes -= other.bytes;
        self.count -= other.count;
    }
}
