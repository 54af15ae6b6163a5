//! One device's saved storages, in the order in which they should move out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};

/// Lower ranks move out first. A number is that of a save, and backward undoes the saves in
/// reverse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// Each claim has been used. Only another backward pass would need it, so the newest is the one
    /// that this pass has left furthest behind.
    Spent(Reverse<u64>),
    /// By the latest claim that has not been used.
    Waiting(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Residency {
    Here,
    /// Here, and it moved out in the last pass.
    Due,
    Writing,
    Reading,
    Out,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Listing {
    pub(super) residency: Residency,
    pub(super) rank: Rank,
    pub(super) bytes: usize,
}

pub(super) struct EvictionOrder<T> {
    lists: [BTreeMap<Rank, T>; 5],
    bytes: [usize; 5],
}

impl<T> Default for EvictionOrder<T> {
    fn default() -> Self {
        Self { lists: Default::default(), bytes: [0; 5] }
    }
}

impl<T: Clone> EvictionOrder<T> {
    pub(super) fn add(&mut self, listing: Listing, item: T) {
        self.lists[listing.residency as usize].insert(listing.rank, item);
        self.bytes[listing.residency as usize] += listing.bytes;
    }

    pub(super) fn remove(&mut self, listing: Listing) {
        self.lists[listing.residency as usize].remove(&listing.rank);
        self.bytes[listing.residency as usize] -= listing.bytes;
    }

    pub(super) fn bytes_in(&self, residency: Residency) -> usize {
        self.bytes[residency as usize]
    }

    pub(super) fn has_any_in_memory(&self) -> bool {
        self.bytes.iter().sum::<usize>() > self.bytes_in(Residency::Out)
    }

    /// The lowest rank above `after` that has one of the `wanted` residencies.
    pub(super) fn next_to_leave(
        &self,
        wanted: &[Residency],
        after: Bound<Rank>,
    ) -> Option<(Rank, T)> {
        let lists = wanted.iter().map(|&residency| &self.lists[residency as usize]);
        let firsts = lists.filter_map(|list| list.range((after, Unbounded)).next());
        firsts.min_by_key(|&(rank, _)| rank).map(|(&rank, item)| (rank, item.clone()))
    }

    /// Of those that are out, the one that backward will need first after `current`.
    pub(super) fn next_to_return(&self, current: Rank) -> Option<T> {
        let (out, boundary) = (&self.lists[Residency::Out as usize], Rank::Waiting(0));
        let next = match current {
            Rank::Waiting(_) => out.range(boundary..current).next_back(),
            Rank::Spent(_) => out.range((Excluded(current), Excluded(boundary))).next(),
        };
        next.map(|(_, item)| item.clone())
    }
}
