//! Decides, from what each pass leaves behind, when a loop deserves a closer look.

use crate::thresholds::{LEAK_BYTES, LEAK_PASSES};

#[derive(Debug, Clone, Copy, Default)]
pub struct Level {
    /// Tensors and storages that earlier passes left alive.
    pub survivors: usize,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Growth {
    observations: u64,
    floor: Level,
    most_survivors: usize,
    rises: usize,
    /// The last module call in which a look was due, and how many such calls there have been.
    calls: (u64, usize),
    /// Doubles the threshold, so that looking costs a logarithm of the growth.
    fruitless_looks: u32,
}

impl Growth {
    /// Takes the level after a pass, and says whether it has grown enough to look into.
    #[inline]
    pub fn observe(&mut self, level: Level) -> bool {
        self.observations += 1;
        // The first pass makes the lazy state, so growth is measured from its end.
        if self.observations == 1
            || 2 * level.survivors <= self.floor.survivors + self.most_survivors
        {
            self.restart(level);
            return false;
        }
        if level.survivors <= self.most_survivors {
            return false;
        }
        self.most_survivors = level.survivors;
        self.rises += 1;
        self.floor.bytes = self.floor.bytes.min(level.bytes);
        self.rises >= LEAK_PASSES && self.is_over_threshold(level)
    }

    /// For a look that is due inside a module's call. All the passes of one call count as one.
    pub fn has_risen_in_enough_calls(&mut self, call: u64) -> bool {
        self.calls = (call, self.calls.1 + usize::from(self.calls.0 != call));
        self.calls.1 >= LEAK_PASSES
    }

    /// Takes the level after a garbage collection, and says whether the growth is still there.
    pub fn persists(&mut self, level: Level) -> bool {
        let persists = self.is_over_threshold(level);
        if persists {
            self.fruitless_looks += 1;
        } else {
            self.most_survivors = level.survivors;
            self.floor.survivors = self.floor.survivors.min(level.survivors);
            self.rises = 0;
        }
        persists
    }

    /// Asks for another look after a few more passes of growth, however little they add.
    pub fn look_again_soon(&mut self) {
        (self.rises, self.fruitless_looks) = (0, self.fruitless_looks.saturating_sub(1));
    }

    fn restart(&mut self, level: Level) {
        (self.floor, self.most_survivors, self.rises) = (level, level.survivors, 0);
        self.calls = (0, 0);
    }

    fn is_over_threshold(&self, level: Level) -> bool {
        let growth = level.bytes.saturating_sub(self.floor.bytes);
        growth >> self.fruitless_looks.min(usize::BITS - 1) >= LEAK_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// The passes at which a look is due, if no collection frees anything.
    fn looks(level: impl Fn(usize) -> (usize, usize)) -> Vec<usize> {
        let mut growth = Growth::default();
        let due = |pass: &usize| {
            let (survivors, bytes) = level(*pass);
            let level = Level { survivors, bytes };
            growth.observe(level) && growth.persists(level)
        };
        (0..200).filter(due).collect()
    }

    #[test]
    fn steady_growth_is_looked_into_ever_less_often() {
        assert_eq!(looks(|pass| (pass + 1, pass * MIB)), [32, 64, 128]);
    }

    #[test]
    fn large_growth_still_takes_several_passes() {
        assert_eq!(looks(|pass| (pass + 1, pass << 30))[0], LEAK_PASSES);
    }

    #[test]
    fn state_that_grows_in_size_alone_is_no_leak() {
        assert!(looks(|pass| (24, pass * 10 * MIB)).is_empty());
    }

    #[test]
    fn lazy_state_does_not_count_towards_a_small_growth() {
        assert!(looks(|pass| (100 + pass, 500 * MIB + pass * 4)).is_empty());
    }

    #[test]
    fn a_buffer_that_is_emptied_in_time_is_no_leak() {
        assert!(looks(|pass| (pass % 20, pass % 20 * MIB)).is_empty());
    }
}
