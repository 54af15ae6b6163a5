//! Pinned host memory for a storage, within the CPU's limits.
//!
//! It cannot be paged, and torch keeps it once it is freed. So it takes at most half of the room that
//! a limit leaves, and the other half stays for the program.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::refuge::{Failed, Refuge};
use super::storage::{Buffer, Storage};
use crate::budget::{Charge, Payer};
use crate::pager;
use crate::thresholds::SMALLEST_PINNED_PIECE;

/// For each power of two, the bytes that are in use in the whole process, and the most that they
/// have been since torch's cache was emptied. That many are still pinned.
static IN_USE: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
static CACHED: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

pub(super) struct Pinned<S: Storage> {
    /// Each with its part of the storage.
    pieces: Vec<(Range<usize>, S::Buffer)>,
    refuge: Arc<Refuge>,
    _charge: Option<Charge>,
}

impl<S: Storage> Pinned<S> {
    /// `None` if it should not, or cannot, be pinned.
    pub(super) fn new(refuge: &Arc<Refuge>, source: S::Source, bytes: usize) -> Option<Self> {
        let total: usize = pinned_pieces(bytes).map(|it| rounded(&it)).sum();
        // What is pinned counts in the accounts already, and needs as much room again beside it.
        let accounts_admit = |idle: usize| {
            let room = refuge.pinned.load(Relaxed) + idle + 2 * total;
            S::with_payer(source, |payer| payer.admit(room).is_ok())
        };
        if !accounts_admit(0) {
            return None;
        }
        if pinned_pieces(bytes).any(|it| idle_in(class(&it)) < rounded(&it)) {
            let may_grow = || {
                let cached: usize = CACHED.iter().map(|it| it.load(Relaxed)).sum();
                accounts_admit(idle()) && cached + 2 * total <= pager::room_for_unmovable()
            };
            let has_room = may_grow() || empty_cache::<S>() && may_grow();
            if !has_room || !pager::make_room_for_unmovable(total) {
                return None;
            }
        }
        let charge =
            |payer: Payer<'_>| (!payer.is_nobody()).then(|| Charge::new(payer, total)).transpose();
        let _charge = S::with_payer(source, charge).ok()?;
        let mut pinned = Self { pieces: Vec::new(), refuge: refuge.clone(), _charge };
        for part in pinned_pieces(bytes) {
            let (buffer, size) = (S::pin(source, part.len())?, rounded(&part));
            let in_use = IN_USE[class(&part)].fetch_add(size, Relaxed) + size;
            CACHED[class(&part)].fetch_max(in_use, Relaxed);
            refuge.pinned.fetch_add(size, Relaxed);
            pinned.pieces.push((part, buffer));
        }
        Some(pinned)
    }

    /// Gives `copy` each buffer with its offset. After an error, all have finished.
    pub(super) fn start(
        &mut self,
        copy: impl Fn(&mut S::Buffer, usize) -> Result<(), String>,
    ) -> Result<(), Failed> {
        let started = self.pieces.iter_mut().try_for_each(|(part, it)| copy(it, part.start));
        started.map_err(Failed::Copy).inspect_err(|_| _ = self.finish())
    }

    /// All are waited for, even after one has failed.
    pub(super) fn finish(&mut self) -> Result<(), Failed> {
        let outcomes = self.pieces.iter_mut().map(|(_, buffer)| buffer.finish());
        outcomes.fold(Ok(()), Result::and).map_err(Failed::Copy)
    }

    /// Each one's offset in the storage, and its memory.
    pub(super) fn pieces(&self) -> impl Iterator<Item = (usize, Range<usize>)> {
        self.pieces.iter().map(|(part, it)| (part.start, it.address()..it.address() + part.len()))
    }
}

impl<S: Storage> Drop for Pinned<S> {
    fn drop(&mut self) {
        for (part, _) in &self.pieces {
            IN_USE[class(part)].fetch_sub(rounded(part), Relaxed);
            self.refuge.pinned.fetch_sub(rounded(part), Relaxed);
        }
    }
}

/// Says whether anything of ours was idle.
pub(super) fn empty_cache<S: Storage>() -> bool {
    let has_idle = idle() > 0;
    if has_idle {
        S::empty_pinned_cache();
        note_cache_emptied();
    }
    has_idle
}

/// Torch has given back its idle pinned memory, or is about to.
pub fn note_cache_emptied() {
    CACHED.iter().zip(&IN_USE).for_each(|(cached, it)| cached.store(it.load(Relaxed), Relaxed));
}

fn idle() -> usize {
    (0..CACHED.len()).map(idle_in).sum()
}

fn idle_in(class: usize) -> usize {
    CACHED[class].load(Relaxed).saturating_sub(IN_USE[class].load(Relaxed))
}

fn rounded(part: &Range<usize>) -> usize {
    part.len().next_power_of_two()
}

fn class(part: &Range<usize>) -> usize {
    rounded(part).ilog2() as usize
}

/// Torch rounds each pinned block up to a power of two, which could nearly double the host memory
/// that a step needs. These pieces waste at most an eighth of a large storage.
fn pinned_pieces(bytes: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    iter::from_fn(move || {
        let rest = Some(bytes - end).filter(|&rest| rest > 0)?;
        let is_last = rest <= SMALLEST_PINNED_PIECE || rest.next_power_of_two() - rest <= bytes / 8;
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
            prop_assert!(pinned - bytes <= (bytes / 8).max(SMALLEST_PINNED_PIECE / 2));
        }
    }
}
