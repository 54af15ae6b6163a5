//! Which variables a stretch of code may read before it writes them.
//!
//! It works backwards from the reads, 64 variables at a time, and visits only the nodes in which
//! one of them is live. A variable that one node writes and then reads costs nothing.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use rustc_hash::{FxHashMap, FxHashSet};

use super::access::Place;
use super::flow::{Edge, Flow};

/// The paths to follow.
#[derive(Clone, Copy)]
pub(super) enum Paths<'a> {
    /// Each `for` loop runs at least once, and no exception skips an assignment.
    Usual,
    AllBut(&'a [Edge]),
}

pub(super) struct Region {
    /// The only way in.
    pub(super) entry: usize,
    /// In bytecode order.
    pub(super) nodes: Vec<usize>,
    /// Reads on other lines do not count.
    pub(super) lines: RangeInclusive<u32>,
}

/// What one node does with each variable of a batch, one bit for each.
#[derive(Clone, Copy, Default)]
struct Masks {
    live: u64,
    written: u64,
    /// For a handler: written by the code that it protects.
    protected: u64,
}

impl Region {
    pub(super) fn reads<'a>(&'a self, flow: &'a Flow) -> impl Iterator<Item = (usize, Place, u32)> {
        let reads = |&node: &usize| flow.0[node].reads.iter().map(move |it| (node, it.0, it.1));
        self.nodes.iter().flat_map(reads).filter(|(.., line)| self.lines.contains(line))
    }

    /// Those of the `wanted` variables whose value at the entry may be read.
    pub(super) fn live_at_entry(
        &self,
        flow: &Flow,
        paths: Paths,
        wanted: impl Fn(Place) -> bool,
    ) -> FxHashSet<Place> {
        let mut found = self.read_before_any_write(flow, &wanted);
        let is_open = |place| wanted(place) && !found.contains(&place);
        let mut numbers = FxHashMap::<Place, usize>::default();
        let mut batches = Vec::<FxHashMap<usize, Masks>>::new();
        let locate = |number: usize| (number / 64, 1_u64 << (number % 64));
        for (node, place, _) in self.reads(flow).filter(|&(_, place, _)| is_open(place)) {
            let next = numbers.len();
            let (batch, bit) = locate(*numbers.entry(place).or_insert(next));
            batches.resize_with(numbers.len().div_ceil(64), Default::default);
            batches[batch].entry(node).or_default().live |= bit;
        }
        for &node in &self.nodes {
            for number in flow.0[node].writes.iter().filter_map(|(place, _)| numbers.get(place)) {
                let (batch, bit) = locate(*number);
                batches[batch].entry(node).or_default().written |= bit;
                for handler in flow.handlers(node) {
                    batches[batch].entry(handler).or_default().protected |= bit;
                }
            }
        }
        let live: Vec<_> = batches.into_iter().map(|it| self.propagate(flow, paths, it)).collect();
        let is_live = |(batch, bit): (usize, u64)| live[batch] & bit != 0;
        found.extend(numbers.into_iter().filter(|it| is_live(locate(it.1))).map(|it| it.0));
        found
    }

    /// Settles the common case in one sweep: a plain forward path leads to a read above every
    /// write.
    fn read_before_any_write(
        &self,
        flow: &Flow,
        wanted: impl Fn(Place) -> bool,
    ) -> FxHashSet<Place> {
        let mut reached = FxHashSet::from_iter([self.entry]);
        let (mut written, mut found) = (FxHashSet::default(), FxHashSet::default());
        for &index in &self.nodes {
            let node = &flow.0[index];
            let leads_here =
                |&(from, edge): &(usize, Edge)| edge == Edge::Plain && reached.contains(&from);
            if index == self.entry || node.predecessors.iter().any(leads_here) {
                reached.insert(index);
                let reads = node.reads.iter().filter(|(_, line)| self.lines.contains(line));
                found
                    .extend(reads.map(|it| it.0).filter(|it| wanted(*it) && !written.contains(it)));
            }
            written.extend(node.writes.iter().map(|it| it.0));
        }
        found
    }

    fn propagate(&self, flow: &Flow, paths: Paths, mut masks: FxHashMap<usize, Masks>) -> u64 {
        let mut work: BTreeSet<usize> = masks.keys().copied().collect();
        // Last first, so that a node mostly comes after all that follow it.
        while let Some(node) = work.pop_last().filter(|&node| node > self.entry) {
            let Masks { live, protected, .. } = masks[&node];
            for &(from, edge) in flow.0[node].predecessors.iter().filter(|_| live != 0) {
                let earlier = masks.entry(from).or_default();
                let passes = match (paths, edge) {
                    (Paths::Usual, Edge::EmptyLoop(_)) => 0,
                    (Paths::Usual, Edge::Raise) => !protected,
                    (Paths::AllBut(excluded), _) if excluded.contains(&edge) => 0,
                    // The exception may come before any of the node's writes.
                    (Paths::AllBut(_), Edge::Raise) => !0,
                    _ => !earlier.written,
                };
                if live & passes & !earlier.live != 0 {
                    earlier.live |= live & passes;
                    work.insert(from);
                }
            }
        }
        masks.get(&self.entry).map_or(0, |entry| entry.live)
    }
}
