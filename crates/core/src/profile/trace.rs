//! The lives of the large blocks around the peak, in bounded space however long the run.
//!
//! Playing them again without some blocks, or with smaller ones, says what a change would save.

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::source::Source;
use crate::thresholds::{MOST_LIVES, TRACED_PEAK_SHARE};

/// Time is counted in allocations.
#[derive(Debug, Clone)]
pub struct Life {
    pub source: Source,
    pub bytes: usize,
    pub born: u64,
    pub died: Option<u64>,
    pub traits: Traits,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Traits {
    pub is_born_in_backward: bool,
    pub has_died_in_backward: bool,
    /// A backward pass began while it was alive.
    pub has_seen_backward: bool,
    /// It was saved in the graph that such a pass began from.
    pub is_for_backward: bool,
    /// `torch.load` made it.
    pub is_loaded: bool,
    /// These two are known only of weights, and of what autograd saved.
    pub is_float32: bool,
    pub is_one_sample: bool,
}

#[derive(Default)]
pub(super) struct Trace {
    /// The latest deaths, oldest first.
    dead: VecDeque<Life>,
    peak: usize,
    deaths_since_peak: usize,
    /// A copy from the moment at which the peak was in the middle of `dead`.
    around_peak: Option<Vec<Life>>,
}

impl Trace {
    pub(super) fn note_total(&mut self, live: usize) {
        if live > self.peak + self.peak / TRACED_PEAK_SHARE {
            (self.peak, self.deaths_since_peak, self.around_peak) = (live, 0, None);
        }
    }

    pub(super) fn note_death(&mut self, life: Life, alive: impl Iterator<Item = Life>) {
        if self.dead.len() == MOST_LIVES {
            self.dead.pop_front();
        }
        self.dead.push_back(life);
        self.deaths_since_peak += 1;
        if self.deaths_since_peak == MOST_LIVES / 2 {
            self.around_peak = Some(self.latest(alive));
        }
    }

    pub(super) fn around_peak(&self, alive: impl Iterator<Item = Life>) -> Vec<Life> {
        self.around_peak.clone().unwrap_or_else(|| self.latest(alive))
    }

    pub(super) fn latest(&self, alive: impl Iterator<Item = Life>) -> Vec<Life> {
        let mut lives: Vec<_> = alive.collect();
        lives.sort_unstable_by_key(|life| Reverse(life.bytes));
        lives.truncate(MOST_LIVES);
        lives.extend(self.dead.iter().cloned());
        lives
    }
}
