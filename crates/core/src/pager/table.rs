//! The blocks, by address and by when they are due, with their sums.

use std::collections::{BTreeMap, BTreeSet};
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::forecast::{History, Use};
use super::group::Group;
use super::moves::Backing;
use crate::budget::Charge;

pub struct Block {
    /// An address is used again, and this is not.
    pub id: u64,
    pub pages: Range<usize>,
    pub origin: Origin,
    pub backing: Backing,
    pub state: State,
    /// All of it, unless it is out. Then it is what has come back by page faults.
    pub counted: usize,
    /// The part of a new block that may not have been written to yet, and so is not resident.
    pub missing: usize,
    /// How many running operators have it.
    pub pins: u32,
    pub history: History,
    /// A parent process has the same pages.
    pub is_inherited: bool,
    pub charge: Option<Charge>,
    pub groups: Vec<Arc<Group>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Own,
    /// The inside of another allocator's block, which starts at this address.
    Heap(usize),
    /// A part of a file that the program mapped.
    Mapping,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    In,
    Leaving,
    Out,
    Entering,
}

#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub counted: usize,
    pub missing: usize,
    pub leaving: usize,
    pub moving: usize,
    /// Of the blocks that are out: what is not in memory, and what is.
    pub out: usize,
    pub stray: usize,
    pub inherited: usize,
    pub extents: usize,
}

#[derive(Default)]
pub struct Table {
    blocks: BTreeMap<usize, Block>,
    /// These two are by time, and then by address.
    resident: BTreeSet<(u64, usize)>,
    awaited: BTreeSet<(u64, usize)>,
    unfilled: BTreeSet<usize>,
    sums: Sums,
}

impl Block {
    pub fn is_moving(&self) -> bool {
        matches!(self.state, State::Leaving | State::Entering)
    }
}

impl Table {
    pub fn sums(&self) -> Sums {
        self.sums
    }

    pub fn len(&self) -> usize {
        self.blocks.len()
    }

    pub fn get(&self, start: usize) -> Option<&Block> {
        self.blocks.get(&start)
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.blocks.values()
    }

    /// From the highest address down.
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Block> {
        let (start, below) = (range.start, self.blocks.range(..range.end).rev());
        below.map(|it| it.1).take_while(move |block| block.pages.end > start)
    }

    /// Those with pages that have not been seen in memory.
    pub fn unfilled(&self) -> impl Iterator<Item = &Block> {
        self.unfilled.iter().map(|start| &self.blocks[start])
    }

    /// Those that have pages to free, each with how far it is from being used, furthest first. One
    /// that is overdue or has no forecast is as far as its time lies behind.
    pub fn furthest(&self, now: u64) -> impl Iterator<Item = (u64, &Block)> {
        let mut rest = self.resident.iter();
        iter::from_fn(move || {
            let (first, last) = (rest.clone().next()?, rest.clone().next_back()?);
            let is_first = now.saturating_sub(first.0) >= last.0.saturating_sub(now);
            let &(due, start) = if is_first { rest.next() } else { rest.next_back() }?;
            Some((due.abs_diff(now), &self.blocks[&start]))
        })
    }

    /// Those that are out and due in this time, earliest first.
    pub fn awaited(&self, times: Range<u64>) -> impl Iterator<Item = &Block> {
        self.awaited.range((times.start, 0)..(times.end, 0)).map(|it| &self.blocks[&it.1])
    }

    pub fn insert(&mut self, block: Block) {
        self.list(&block, true);
        self.blocks.insert(block.pages.start, block);
    }

    pub fn remove(&mut self, start: usize) -> Option<Block> {
        self.blocks.remove(&start).inspect(|block| self.list(block, false))
    }

    /// The only way to change a block, so that the orders and sums cannot fall behind.
    pub fn change<R>(&mut self, start: usize, change: impl FnOnce(&mut Block) -> R) -> Option<R> {
        let mut block = self.remove(start)?;
        let result = change(&mut block);
        self.insert(block);
        Some(result)
    }

    fn list(&mut self, block: &Block, is_added: bool) {
        fn set<T: Ord>(set: &mut BTreeSet<T>, item: T, is_added: bool) {
            _ = if is_added { set.insert(item) } else { set.remove(&item) };
        }
        let (start, is_out) = (block.pages.start, block.state == State::Out);
        if block.counted > 0 && !block.is_moving() && (block.pins == 0 || is_out) {
            set(&mut self.resident, (block.history.due, start), is_added);
        }
        if is_out && matches!(block.history.expected, Some(Use::Read | Use::Write)) {
            set(&mut self.awaited, (block.history.due, start), is_added);
        }
        if block.missing > 0 {
            set(&mut self.unfilled, start, is_added);
        }
        let count = |sum: &mut usize, is_part: bool, bytes: usize| match (is_part, is_added) {
            (true, true) => *sum += bytes,
            (true, false) => *sum -= bytes,
            (false, _) => {}
        };
        let sums = &mut self.sums;
        count(&mut sums.counted, true, block.counted);
        count(&mut sums.missing, true, block.missing);
        count(&mut sums.leaving, block.state == State::Leaving, block.counted);
        count(&mut sums.moving, block.is_moving(), block.counted);
        count(&mut sums.out, is_out, block.pages.len() - block.counted);
        count(&mut sums.stray, is_out, block.counted);
        count(&mut sums.inherited, block.is_inherited, block.counted);
        count(&mut sums.extents, matches!(block.backing, Backing::Extent(_)), 1);
    }
}
