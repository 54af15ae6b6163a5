//! One device's saved storages, in the order in which they should move out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

/// Lower ranks move out first. A number is that of a save, and backward undoes the saves in reverse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// Each claim has been used. Only another backward pass would need it, so the newest is the one
    /// that this pass has left furthest behind.
    Spent(Reverse<u64>),
    /// By the latest claim that has not been used.
    Waiting(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Shelf {
    Here,
    /// Here, and it moved out in the last pass.
    Due,
    Writing,
    Reading,
    Out,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Listing {
    pub(super) shelf: Shelf,
    pub(super) rank: Rank,
    pub(super) bytes: usize,
}

pub(super) struct Book<T> {
    shelves: [BTreeMap<Rank, T>; 5],
    bytes: [usize; 5],
}

impl<T> Default for Book<T> {
    fn default() -> Self {
        Self { shelves: Default::default(), bytes: [0; 5] }
    }
}

impl<T: Clone> Book<T> {
    pub(super) fn add(&mut self, listing: Listing, item: T) {
        self.shelves[listing.shelf as usize].insert(listing.rank, item);
        self.bytes[listing.shelf as usize] += listing.bytes;
    }

    pub(super) fn remove(&mut self, listing: Listing) {
        self.shelves[listing.shelf as usize].remove(&listing.rank);
        self.bytes[listing.shelf as usize] -= listing.bytes;
    }

    pub(super) fn bytes_on(&self, shelf: Shelf) -> usize {
        self.bytes[shelf as usize]
    }

    pub(super) fn has_any_in_memory(&self) -> bool {
        self.bytes.iter().sum::<usize>() > self.bytes_on(Shelf::Out)
    }

    /// The lowest rank on any of these shelves that is above `after`.
    pub(super) fn next_to_leave(
        &self,
        shelves: &[Shelf],
        after: Option<Rank>,
    ) -> Option<(Rank, T)> {
        let range = (after.map_or(Unbounded, Excluded), Unbounded);
        let firsts = shelves.iter().filter_map(|&it| self.shelves[it as usize].range(range).next());
        firsts.min_by_key(|it| it.0).map(|(&rank, item)| (rank, item.clone()))
    }

    /// Of those that are out, the one that backward will need first after `current`.
    pub(super) fn next_to_return(&self, current: Rank) -> Option<(Rank, T)> {
        let (out, boundary) = (&self.shelves[Shelf::Out as usize], Rank::Waiting(0));
        let next = match current {
            Rank::Waiting(_) => out.range(boundary..current).next_back(),
            Rank::Spent(_) => out.range((Excluded(current), Excluded(boundary))).next(),
        };
        next.map(|(&rank, item)| (rank, item.clone()))
    }
}
