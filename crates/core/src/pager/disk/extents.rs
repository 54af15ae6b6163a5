//! Hands out the space in a file, lowest first, so that the file stays small.

use std::collections::BTreeMap;

#[derive(Default)]
pub(super) struct Extents {
    /// Lengths by offset. No hole touches another, or the end.
    holes: BTreeMap<u64, u64>,
    end: u64,
}

impl Extents {
    pub(super) fn take(&mut self, length: u64) -> u64 {
        let Some((&offset, &hole)) = self.holes.iter().find(|hole| *hole.1 >= length) else {
            self.end += length;
            return self.end - length;
        };
        self.holes.remove(&offset);
        if hole > length {
            self.holes.insert(offset + length, hole - length);
        }
        offset
    }

    pub(super) fn give(&mut self, offset: u64, length: u64) {
        let end = offset + length + self.holes.remove(&(offset + length)).unwrap_or(0);
        let before = self.holes.range(..offset).next_back().filter(|it| it.0 + it.1 == offset);
        let start = before.map_or(offset, |hole| *hole.0);
        if end == self.end {
            self.holes.remove(&start);
            self.end = start;
        } else {
            self.holes.insert(start, end - start);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn extents_never_overlap_and_all_come_back(steps: Vec<(bool, u8)>) {
            let (mut extents, mut taken) = (Extents::default(), Vec::<(u64, u64)>::new());
            for (takes, number) in steps {
                if takes || taken.is_empty() {
                    let length = u64::from(number % 8) + 1;
                    let offset = extents.take(length);
                    prop_assert!(taken.iter().all(|it| offset + length <= it.0 || it.0 + it.1 <= offset));
                    taken.push((offset, length));
                } else {
                    let (offset, length) = taken.swap_remove(usize::from(number) % taken.len());
                    extents.give(offset, length);
                }
            }
            taken.into_iter().for_each(|(offset, length)| extents.give(offset, length));
            prop_assert!(extents.end == 0 && extents.holes.is_empty());
        }
    }
}
