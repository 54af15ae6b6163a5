//! Memory over time, in bounded space however long the run.

use std::time::Instant;

use crate::thresholds::MOST_SAMPLES;

pub struct Timeline {
    start: Instant,
    /// Seconds since the start, and the most bytes seen since the sample before.
    samples: Vec<(f64, usize)>,
    stride: usize,
    skipped: usize,
    highest: usize,
}

impl Timeline {
    pub fn start() -> Self {
        Self { start: Instant::now(), samples: vec![(0.0, 0)], stride: 1, skipped: 0, highest: 0 }
    }

    pub fn record(&mut self, bytes: usize) {
        self.highest = self.highest.max(bytes);
        self.skipped += 1;
        if self.skipped < self.stride {
            return;
        }
        self.samples.push((self.start.elapsed().as_secs_f64(), self.highest));
        (self.skipped, self.highest) = (0, 0);
        if self.samples.len() == MOST_SAMPLES {
            let merge = |pair: &[(f64, usize)]| (pair[1].0, pair[0].1.max(pair[1].1));
            self.samples = self.samples.chunks_exact(2).map(merge).collect();
            self.stride *= 2;
        }
    }

    pub fn until_now(&self, bytes: usize) -> Vec<(f64, usize)> {
        let now = self.start.elapsed().as_secs_f64();
        [&self.samples[..], &[(now, self.highest.max(bytes)), (now, bytes)]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_peak() {
        let mut timeline = Timeline::start();
        (0..100_000).for_each(|step| timeline.record(if step == 777 { 9 } else { 1 }));
        let samples = timeline.until_now(0);
        assert!(samples.len() <= MOST_SAMPLES + 2);
        assert_eq!(samples.iter().map(|sample| sample.1).max(), Some(9));
    }
}
