//! Notices when a loop makes the whole process grow steadily, whatever the memory is for.

use crate::thresholds::{
    GROWTH_STEP_BYTES, MOST_PASSES_UNSAMPLED, MOST_UNEVEN_GROWTH, STEPS_TO_FIRST_CENSUS,
    STEPS_TO_SECOND_CENSUS,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Look {
    First,
    Second,
}

#[derive(Clone, Copy)]
struct Step {
    pass: u64,
    bytes: usize,
}

#[derive(Default)]
pub struct ProcessGrowth {
    next_sample: u64,
    last: Option<Step>,
    steps: usize,
    last_call: Option<u64>,
    /// A census frees idle pages, which the next pass takes again, so that step's pace says
    /// nothing.
    follows_a_census: bool,
    /// The slowest and the fastest of the steps, in bytes for each pass.
    paces: Option<(f64, f64)>,
    /// Doubles the step, so that looking costs a logarithm of the growth.
    fruitless_climbs: u32,
}

impl ProcessGrowth {
    /// Reading the process's size costs as much as many passes, so it is done ever less often.
    #[inline]
    pub fn wants_sample(&mut self, pass: u64) -> bool {
        // The first pass makes the lazy state, and most lines are run only once.
        let is_due = pass > self.next_sample.max(1);
        if is_due {
            self.next_sample = pass + (pass / 16).min(MOST_PASSES_UNSAMPLED);
        }
        is_due
    }

    /// Whether `bytes` is a step above the last one.
    pub fn has_risen(&mut self, pass: u64, bytes: usize) -> bool {
        let step = GROWTH_STEP_BYTES << self.fruitless_climbs.min(20);
        match self.last {
            Some(last) if bytes + step > last.bytes => bytes >= last.bytes + step,
            _ => {
                self.restart(pass, bytes);
                false
            }
        }
    }

    /// Counts the step that [`Self::has_risen`] saw, unless it is in the last one's module `call`.
    pub fn step(&mut self, pass: u64, bytes: usize, call: Option<u64>) -> Option<Look> {
        if std::mem::replace(&mut self.last_call, call) == call && call.is_some() {
            return None;
        }
        let last = self.last.replace(Step { pass, bytes })?;
        let pace = bytes.saturating_sub(last.bytes) as f64 / (pass - last.pass).max(1) as f64;
        let (slowest, fastest) =
            self.paces.map_or((pace, pace), |(slow, fast)| (slow.min(pace), fast.max(pace)));
        let follows_a_census = std::mem::take(&mut self.follows_a_census);
        (self.steps, self.paces) = match fastest <= slowest * MOST_UNEVEN_GROWTH {
            _ if follows_a_census => (self.steps + 1, self.paces),
            true => (self.steps + 1, Some((slowest, fastest))),
            false => (1, Some((pace, pace))),
        };
        match self.steps {
            STEPS_TO_FIRST_CENSUS => Some(Look::First),
            STEPS_TO_SECOND_CENSUS => {
                self.fruitless_climbs += 1;
                self.restart(pass, bytes);
                Some(Look::Second)
            }
            _ => None,
        }
    }

    /// Leaves out growth that is not the loop's, such as a census's own.
    pub fn rebase(&mut self, pass: u64, bytes: usize) {
        (self.last, self.follows_a_census) = (Some(Step { pass, bytes }), true);
    }

    /// Leaves out what a census in the middle of a step has added or freed.
    pub fn leave_out(&mut self, before: usize, after: usize) {
        if let Some(last) = &mut self.last {
            last.bytes = (last.bytes + after).saturating_sub(before);
            self.follows_a_census = true;
        }
    }

    fn restart(&mut self, pass: u64, bytes: usize) {
        (self.last, self.steps, self.paces) = (Some(Step { pass, bytes }), 0, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// The passes at which a second look is due.
    fn looks(passes: u64, bytes: impl Fn(usize) -> usize) -> Vec<u64> {
        let mut climb = ProcessGrowth::default();
        let is_due = |&pass: &u64| {
            let bytes = 500 * MIB + bytes(pass as usize);
            climb.wants_sample(pass)
                && climb.has_risen(pass, bytes)
                && climb.step(pass, bytes, None) == Some(Look::Second)
        };
        (1..=passes).filter(is_due).collect()
    }

    #[test]
    fn steady_growth_is_looked_into_ever_less_often() {
        let looks = looks(1000, |pass| pass * MIB);
        assert!(looks.len() <= 4 && (64..90).contains(&looks[0]), "{looks:?}");
    }

    #[test]
    fn slow_growth_and_late_growth_are_seen() {
        assert_eq!(looks(1_000_000, |pass| pass * 100).len(), 1);
        assert!(looks(1_020_000, |pass| pass.saturating_sub(1_000_000) * MIB)[0] < 1_012_000);
    }

    #[test]
    fn the_memory_of_another_census_does_not_hide_steady_growth() {
        let (mut growth, mut own) = (ProcessGrowth::default(), 0);
        let due = (1..50).find(|&pass| {
            let bytes = |own| 500 * MIB + 4 * MIB * pass as usize + own;
            if pass % 8 == 0 {
                growth.leave_out(bytes(own), bytes(own + 60 * MIB));
                own += 60 * MIB;
            }
            growth.has_risen(pass, bytes(own))
                && growth.step(pass, bytes(own), None) == Some(Look::Second)
        });
        assert_eq!(due, Some(17));
    }

    #[test]
    fn jumps_a_filling_cache_and_a_sawtooth_are_no_climb() {
        assert!(looks(1000, |pass| (pass.ilog(3) as usize) * 300 * MIB).is_empty());
        assert!(looks(10_000, |pass| 90 * MIB * pass / (pass + 100)).is_empty());
        assert!(looks(400, |pass| pass % 50 * MIB).is_empty());
    }
}
