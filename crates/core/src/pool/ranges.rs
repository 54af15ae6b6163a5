//! A set of addresses, kept as runs that can be found by place or by length.

use std::collections::{BTreeMap, BTreeSet};

use crate::os::memory::{PAGE, inward};

pub(super) type Range = std::ops::Range<usize>;

/// What two ranges share. It may be empty.
pub(super) fn overlap(left: &Range, right: &Range) -> Range {
    let start = left.start.max(right.start);
    start..start.max(left.end.min(right.end))
}

/// No two runs touch.
#[derive(Clone)]
pub(super) struct Ranges {
    end_by_start: BTreeMap<usize, usize>,
    /// Each run's length and start.
    by_len: BTreeSet<(usize, usize)>,
    page_bytes: usize,
}

impl Ranges {
    pub(super) const fn new() -> Self {
        Self { end_by_start: BTreeMap::new(), by_len: BTreeSet::new(), page_bytes: 0 }
    }

    pub(super) fn run_count(&self) -> usize {
        self.end_by_start.len()
    }

    /// The bytes in the pages that lie wholly in the set.
    pub(super) fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// Adds addresses that the set lacks, and returns the run that they become part of.
    pub(super) fn insert(&mut self, mut range: Range) -> Range {
        debug_assert!(!range.is_empty() && self.last_within(&range).is_none());
        if let Some(&end) = self.end_by_start.get(&range.end) {
            self.unlist(range.end..end);
            range.end = end;
        }
        if let Some(before) = self.last_before(range.start).filter(|it| it.end == range.start) {
            range.start = before.start;
            self.unlist(before);
        }
        self.list(range.clone());
        range
    }

    /// Removes whatever part of `range` the set has.
    pub(super) fn remove(&mut self, range: &Range) {
        while self.pop_within(range).is_some() {}
    }

    /// Removes and returns the last piece of the set that lies in `range`.
    pub(super) fn pop_within(&mut self, range: &Range) -> Option<Range> {
        let run = self.last_within(range)?;
        let piece = overlap(&run, range);
        self.split(run, &piece);
        Some(piece)
    }

    /// Removes and returns the start of the shortest run that has `len` bytes.
    pub(super) fn pop_best_fit(&mut self, len: usize) -> Option<Range> {
        let run = self.at_least(len).next()?;
        let piece = run.start..run.start + len;
        self.split(run, &piece);
        Some(piece)
    }

    /// The runs of `len` bytes or more, shortest first.
    pub(super) fn at_least(&self, len: usize) -> impl DoubleEndedIterator<Item = Range> {
        self.by_len.range((len, 0)..).map(|&(len, start)| start..start + len)
    }

    pub(super) fn longest(&self) -> Option<Range> {
        self.at_least(0).next_back()
    }

    /// The run that `address` is in.
    pub(super) fn around(&self, address: usize) -> Option<Range> {
        self.last_within(&(address..address + 1))
    }

    pub(super) fn contains(&self, range: &Range) -> bool {
        self.around(range.start).is_some_and(|run| range.end <= run.end)
    }

    /// The last piece of `range` that the set lacks.
    pub(super) fn last_gap_within(&self, range: &Range) -> Option<Range> {
        let end = self.around(range.end - 1).map_or(range.end, |run| run.start);
        let start = self.last_before(end).map_or(0, |run| run.end).max(range.start);
        (start < end).then_some(start..end)
    }

    fn last_within(&self, range: &Range) -> Option<Range> {
        self.last_before(range.end).filter(|run| !overlap(run, range).is_empty())
    }

    fn last_before(&self, address: usize) -> Option<Range> {
        self.end_by_start.range(..address).next_back().map(|(&start, &end)| start..end)
    }

    fn split(&mut self, run: Range, removed: &Range) {
        self.unlist(run.clone());
        for rest in [run.start..removed.start, removed.end..run.end] {
            if !rest.is_empty() {
                self.list(rest);
            }
        }
    }

    fn list(&mut self, run: Range) {
        self.end_by_start.insert(run.start, run.end);
        self.by_len.insert((run.len(), run.start));
        self.page_bytes += inward(&run, PAGE).len();
    }

    fn unlist(&mut self, run: Range) {
        self.end_by_start.remove(&run.start);
        self.by_len.remove(&(run.len(), run.start));
        self.page_bytes -= inward(&run, PAGE).len();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const UNIT: usize = PAGE / 4;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_agrees_with_a_flag_for_each_address(
            edits in prop::collection::vec((any::<bool>(), 0..48usize, 1..16usize), 1..40),
        ) {
            let (mut set, mut flags) = (Ranges::new(), [false; 64]);
            for (adds, first, count) in edits {
                let range = first * UNIT..(first + count) * UNIT;
                let flagged = &mut flags[first..first + count];
                prop_assert_eq!(set.contains(&range), !flagged.contains(&false));
                flagged.fill(adds);
                if adds {
                    while let Some(gap) = set.last_gap_within(&range) {
                        set.insert(gap);
                    }
                } else {
                    set.remove(&range);
                }
                for (index, &flag) in flags.iter().enumerate() {
                    prop_assert_eq!(set.around(index * UNIT).is_some(), flag);
                }
                let runs = flags.split(|flag| !flag).map(|run| run.len() * UNIT);
                let mut lens: Vec<_> = runs.filter(|&len| len > 0).collect();
                lens.sort_unstable();
                prop_assert!(set.at_least(0).map(|run| run.len()).eq(lens));
                let pages = flags.chunks(PAGE / UNIT).filter(|page| !page.contains(&false));
                prop_assert_eq!(set.page_bytes(), pages.count() * PAGE);
            }
        }
    }
}
