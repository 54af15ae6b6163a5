//! Each line's bytes over time, in bounded space however long the run.
//!
//! Time is cut into equal intervals. Each keeps the moment at which the total was highest, so that
//! the lines can be stacked and no peak is lost. When there are too many, neighbours merge.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::source::Place;
use crate::thresholds::{FIRST_INTERVAL, MOST_INTERVALS, MOST_TRACKS};

/// Tells the time since the block began. It never goes back.
pub type Clock = Box<dyn Fn() -> Duration + Send>;

pub struct Tracks {
    clock: Clock,
    interval: Duration,
    /// When the open interval ends.
    deadline: Duration,
    /// The highest total of each interval that has ended.
    tops: Vec<usize>,
    by_place: FxHashMap<Option<Place>, Track>,
    prune_at: usize,
    live: usize,
    /// The highest total of the open interval, and a number that changes whenever that is reached.
    top: usize,
    top_number: u64,
    stopped_at: Option<Duration>,
}

#[derive(Default)]
struct Track {
    live: usize,
    /// As in a table's row, this is set aside at the first change after a top.
    at_top: usize,
    top_number: u64,
    past: Vec<usize>,
}

impl Tracks {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            interval: FIRST_INTERVAL,
            deadline: FIRST_INTERVAL,
            tops: Vec::new(),
            by_place: FxHashMap::default(),
            prune_at: MOST_TRACKS,
            live: 0,
            top: 0,
            top_number: 0,
            stopped_at: None,
        }
    }

    pub(super) fn stop(&mut self) {
        self.stopped_at.get_or_insert_with(&self.clock);
    }

    /// When each interval ended. The last one is the time since, in which nothing has changed.
    pub fn seconds(&self) -> Vec<f64> {
        let now = self.stopped_at.unwrap_or_else(&self.clock);
        let ends = (1..=self.tops.len() as u32).map(|number| self.interval * number);
        ends.chain([self.deadline.min(now), now]).map(|end| end.as_secs_f64()).collect()
    }

    /// Each line's bytes at the top of each interval.
    pub fn lines(&self) -> impl Iterator<Item = (&Option<Place>, Vec<usize>)> {
        self.by_place.iter().map(|(place, track)| {
            (place, [&track.past[..], &[track.at(self.top_number), track.live]].concat())
        })
    }

    /// Applies `change` to the line's live bytes, and to the total.
    pub(super) fn change(&mut self, place: &Option<Place>, change: impl Fn(usize) -> usize) {
        if self.stopped_at.is_some() {
            return;
        }
        let now = (self.clock)();
        while now >= self.deadline {
            self.end_interval();
        }
        if self.by_place.len() >= self.prune_at {
            self.prune();
        }
        let top_number = self.top_number;
        let track = self.track(place);
        (track.at_top, track.top_number) = (track.at(top_number), top_number);
        track.live = change(track.live);
        self.live = change(self.live);
        if self.live > self.top {
            (self.top, self.top_number) = (self.live, top_number + 1);
        }
    }

    fn track(&mut self, place: &Option<Place>) -> &mut Track {
        let new = || Track { past: vec![0; self.tops.len()], ..Track::default() };
        self.by_place.entry(place.clone()).or_insert_with(new)
    }

    fn end_interval(&mut self) {
        self.tops.push(self.top);
        for track in self.by_place.values_mut() {
            track.past.push(track.at(self.top_number));
        }
        (self.top, self.top_number) = (self.live, self.top_number + 1);
        if self.tops.len() == MOST_INTERVALS {
            self.merge_neighbours();
        }
        self.deadline += self.interval;
    }

    fn merge_neighbours(&mut self) {
        let higher = |first: usize| first + usize::from(self.tops[first + 1] > self.tops[first]);
        let kept: Vec<_> = (0..MOST_INTERVALS).step_by(2).map(higher).collect();
        let pasts = self.by_place.values_mut().map(|track| &mut track.past);
        for sizes in pasts.chain([&mut self.tops]) {
            *sizes = kept.iter().map(|&index| sizes[index]).collect();
        }
        self.interval *= 2;
    }

    #[cold]
    fn prune(&mut self) {
        let top_number = self.top_number;
        let height = |track: &Track| track.past.iter().fold(track.at(top_number), |a, &b| a.max(b));
        let finished = self.by_place.iter().filter(|it| it.0.is_some() && it.1.live == 0);
        let mut finished: Vec<_> = finished.map(|it| (height(it.1), it.0.clone())).collect();
        finished.sort_unstable_by_key(|it| it.0);
        finished.truncate(finished.len().saturating_sub(MOST_TRACKS / 2));
        for (_, place) in finished {
            let Some(track) = self.by_place.remove(&place) else { continue };
            let unknown = self.track(&None);
            unknown.at_top = unknown.at(top_number) + track.at(top_number);
            unknown.top_number = top_number;
            unknown.past.iter_mut().zip(track.past).for_each(|(sum, bytes)| *sum += bytes);
        }
        self.prune_at = self.by_place.len() + MOST_TRACKS / 2;
    }
}

impl Track {
    fn at(&self, top_number: u64) -> usize {
        if self.top_number == top_number { self.at_top } else { self.live }
    }
}
