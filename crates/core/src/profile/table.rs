//! One device's live blocks by source, now and at the peak.
//!
//! A new peak copies nothing. It only notes its time, and a row sets its figures aside just before
//! it first changes after that. So every operation takes constant time.

use derive_more::{AddAssign, SubAssign};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::source::{ModuleName, Role, Source};
use super::trace::{Life, Trace, Traits};
use super::tracks::Tracks;
use crate::thresholds::{LEAK_BYTES, SMALLEST_TRACED};

#[derive(Debug, Clone, Copy, PartialEq, Default, AddAssign, SubAssign)]
pub struct Sum {
    pub bytes: usize,
    pub count: usize,
}

/// Valid until the block is removed.
pub type BlockId = usize;

#[derive(Default)]
pub struct Table {
    blocks: Slab<Block>,
    rows: FxHashMap<Source, Row>,
    prune_at: usize,
    live: usize,
    peak: usize,
    /// Time is counted in allocations.
    clock: u64,
    peak_time: u64,
    tracks: Option<Tracks>,
    trace: Trace,
    backward_passes: u64,
    /// The latest request that was refused, as if it had been granted.
    refused: Option<Life>,
}

struct Block {
    source: Source,
    bytes: usize,
    /// When it was made, or last came back from disk. `None` while it is there.
    birth_time: Option<u64>,
    made: u64,
    /// How many had begun when it was made.
    backward_passes: u64,
    traits: Traits,
}

#[derive(Default)]
struct Row {
    live: Sum,
    /// Its figures at `peak_time`. If the table has had a later peak, `live` has those for that.
    at_peak: Sum,
    peak_time: u64,
}

impl Table {
    pub fn new(tracks: Option<Tracks>) -> Self {
        Self { tracks, ..Self::default() }
    }

    pub fn add(&mut self, source: Source, bytes: usize) -> BlockId {
        if self.rows.len() >= self.prune_at {
            self.prune();
        }
        let id = self.blocks.insert(Block {
            source,
            bytes,
            birth_time: None,
            made: self.clock + 1,
            backward_passes: self.backward_passes,
            traits: Traits::default(),
        });
        self.move_in(id);
        id
    }

    pub fn remove(&mut self, id: BlockId) {
        self.move_out(id);
        if let Some(block) = self.blocks.try_remove(id).filter(|it| it.bytes >= SMALLEST_TRACED) {
            let life = Life { died: Some(self.clock), ..block.life(self.backward_passes) };
            self.trace.note_death(life, large_lives(&self.blocks, self.backward_passes));
        }
    }

    /// It keeps its source, and counts for nothing until it is back.
    pub fn move_out(&mut self, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id).filter(|it| it.birth_time.is_some()) else {
            return;
        };
        block.birth_time = None;
        let (source, bytes) = (block.source.clone(), block.bytes);
        self.row(&source).live -= Sum::one(bytes);
        if let Some(tracks) = &mut self.tracks {
            tracks.change(&source.place, |live| live - bytes);
        }
        self.live -= bytes;
    }

    pub fn move_in(&mut self, id: BlockId) {
        let Some(block) = self.blocks.get_mut(id).filter(|it| it.birth_time.is_none()) else {
            return;
        };
        self.clock += 1;
        block.birth_time = Some(self.clock);
        let (source, bytes) = (block.source.clone(), block.bytes);
        self.row(&source).live += Sum::one(bytes);
        if let Some(tracks) = &mut self.tracks {
            tracks.change(&source.place, |live| live + bytes);
        }
        self.live += bytes;
        if self.live > self.peak {
            (self.peak, self.peak_time) = (self.live, self.clock);
            self.trace.note_total(self.live);
        }
    }

    pub fn source_of(&self, id: BlockId) -> Option<&Source> {
        Some(&self.blocks.get(id)?.source)
    }

    pub fn change_traits(&mut self, id: BlockId, change: impl FnOnce(&mut Traits)) {
        if let Some(block) = self.blocks.get_mut(id) {
            change(&mut block.traits);
        }
    }

    pub fn note_backward(&mut self) {
        self.backward_passes += 1;
    }

    pub fn note_refusal(&mut self, source: Source, bytes: usize, traits: Traits) {
        self.clock += 1;
        self.refused = Some(Life { source, bytes, born: self.clock, died: None, traits });
    }

    /// Whether the last request was refused, with enough at stake to deserve advice.
    pub fn has_just_refused_much(&self) -> bool {
        let is_large = |it: &Life| self.live.saturating_add(it.bytes) >= LEAK_BYTES;
        self.refused.as_ref().is_some_and(|it| it.born == self.clock && is_large(it))
    }

    pub fn lives_around_peak(&self) -> Vec<Life> {
        self.trace.around_peak(large_lives(&self.blocks, self.backward_passes))
    }

    /// As they stood at the last refusal, and with the request. `None` if there has been none.
    pub fn lives_at_refusal(&self) -> Option<Vec<Life>> {
        let refused = self.refused.clone()?;
        let mut lives = self.trace.latest(large_lives(&self.blocks, self.backward_passes));
        lives.retain(|it| it.born < refused.born);
        lives.iter_mut().for_each(|it| _ = it.died.take_if(|died| *died >= refused.born));
        lives.push(refused);
        Some(lives)
    }

    pub fn live_bytes(&self) -> usize {
        self.live
    }

    /// What a block is for is learnt after its birth. That also corrects a peak that it was part
    /// of.
    pub fn label(&mut self, id: BlockId, role: Role, module: Option<&ModuleName>) {
        let Some(block) = self.blocks.get_mut(id) else { return };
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
        let Some(birth_time) = block.birth_time else { return };
        let (new, live) = (block.source.clone(), Sum::one(block.bytes));
        let at_peak = if birth_time <= self.peak_time { live } else { Sum::default() };
        let row = self.row(&old);
        row.live -= live;
        row.at_peak -= at_peak;
        let row = self.row(&new);
        row.live += live;
        row.at_peak += at_peak;
    }

    pub fn live(&self) -> impl Iterator<Item = (&Source, Sum)> {
        self.rows.iter().map(|(source, row)| (source, row.live)).filter(|it| it.1.count > 0)
    }

    pub fn at_peak(&self) -> impl Iterator<Item = (&Source, Sum)> {
        let rows = self.rows.iter().map(|(source, row)| (source, row.at(self.peak_time)));
        rows.filter(|it| it.1.count > 0)
    }

    pub fn tracks(&self) -> Option<&Tracks> {
        self.tracks.as_ref()
    }

    /// The block is over, so its history is.
    pub fn stop_tracks(&mut self) {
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
        self.rows.len() + self.blocks.capacity()
    }
}

fn large_lives(blocks: &Slab<Block>, backward_passes: u64) -> impl Iterator<Item = Life> {
    let large = blocks.iter().filter(|(_, block)| block.bytes >= SMALLEST_TRACED);
    large.map(move |(_, block)| block.life(backward_passes))
}

impl Block {
    fn life(&self, backward_passes: u64) -> Life {
        let has_seen_backward = backward_passes > self.backward_passes;
        let traits = Traits { has_seen_backward, ..self.traits };
        Life { source: self.source.clone(), bytes: self.bytes, born: self.made, died: None, traits }
    }
}

impl Row {
    fn at(&self, peak_time: u64) -> Sum {
        if self.peak_time == peak_time { self.at_peak } else { self.live }
    }
}

impl Sum {
    pub fn one(bytes: usize) -> Self {
        Self { bytes, count: 1 }
    }
}
