//! Cuts a GPU's storage into the pieces that go to pinned host memory.

use std::iter;
use std::ops::Range;

/// A smaller piece would save less than its copy costs.
const SMALLEST_CUT: usize = 1 << 20;

/// Torch rounds each pinned block up to a power of two, which could nearly double the host memory
/// that a step needs. These pieces waste at most an eighth of a large storage.
pub(crate) fn pinned_pieces(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    iter::from_fn(move || {
        let rest = Some(bytes - end).filter(|&rest| rest > 0)?;
        let is_last = rest <= SMALLEST_CUT || rest.next_power_of_two() - rest <= bytes / 8;
        let start = end;
        end += if is_last { rest } else { 1 << rest.ilog2() };
        Some(start..end)
    })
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
        fn a_few_pieces_cover_the_storage_and_waste_little(bytes in 1..1usize << 30) {
            let pieces: Vec<_> = pinned_pieces(bytes).collect();
            let end = pieces.iter().try_fold(0, |end, it| (it.start == end).then_some(it.end));
            let pinned: usize = pieces.iter().map(|it| it.len().next_power_of_two()).sum();
            prop_assert!(end == Some(bytes) && pieces.len() <= 4);
            prop_assert!(pinned - bytes <= (bytes / 8).max(SMALLEST_CUT / 2));
        }
    }
}
