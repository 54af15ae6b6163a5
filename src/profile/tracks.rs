//! Each line's bytes over time, in bounded space however long the run.
//!
//! Time is cut into intervals of equally many allocations and frees. Each keeps the moment at which
//! the total was highest, so that the lines can be stacked and no peak is lost. When there are too
//! many, neighbours merge.

use std::time::Instant;

use rustc_hash::FxHashMap;

use super::source::Place;

pub(super) const MOST_INTERVALS: usize = 512;
/// Beyond this many lines, the smallest of those with nothing alive join the unknown line.
pub(super) const MOST_TRACKS: usize = 256;

pub(crate) struct Tracks {
    start: Instant,
    /// For each interval that has ended: when, and its highest total.
    intervals: Vec<(f64, usize)>,
    by_place: FxHashMap<Option<Place>, Track>,
    prune_at: usize,
    events_per_interval: u64,
    events: u64,
    live: usize,
    /// The highest total of the open interval, and a number that changes whenever that is reached.
    top: usize,
    top_number: u64,
    is_stopped: bool,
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
    pub(crate) fn since(start: Instant) -> Self {
        Self {
            start,
            intervals: Vec::new(),
            by_place: FxHashMap::default(),
            prune_at: MOST_TRACKS,
            events_per_interval: 1,
            // The first event ends an empty interval, which shows the time before it.
            events: 1,
            live: 0,
            top: 0,
            top_number: 0,
            is_stopped: false,
        }
    }

    pub(super) fn add(&mut self, place: &Option<Place>, bytes: usize) {
        self.change(place, |live| live + bytes);
    }

    pub(super) fn remove(&mut self, place: &Option<Place>, bytes: usize) {
        self.change(place, |live| live - bytes);
    }

    pub(super) fn stop(&mut self) {
        if !self.is_stopped {
            self.end_interval();
            self.is_stopped = true;
        }
    }

    /// When each interval ended.
    pub(crate) fn seconds(&self) -> Vec<f64> {
        let now = (!self.is_stopped).then(|| self.start.elapsed().as_secs_f64());
        self.intervals.iter().map(|interval| interval.0).chain(now).collect()
    }

    /// Each line's bytes at the top of each interval.
    pub(crate) fn lines(&self) -> impl Iterator<Item = (&Option<Place>, Vec<usize>)> {
        self.by_place.iter().map(|(place, track)| {
            let now = (!self.is_stopped).then(|| track.at(self.top_number));
            (place, track.past.iter().copied().chain(now).collect())
        })
    }

    fn change(&mut self, place: &Option<Place>, change: impl Fn(usize) -> usize) {
        if self.is_stopped {
            return;
        }
        if self.events >= self.events_per_interval {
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
        if self.events == 0 || self.live > self.top {
            (self.top, self.top_number) = (self.live, top_number + 1);
        }
        self.events += 1;
    }

    fn track(&mut self, place: &Option<Place>) -> &mut Track {
        let new = || Track { past: vec![0; self.intervals.len()], ..Track::default() };
        self.by_place.entry(place.clone()).or_insert_with(new)
    }

    fn end_interval(&mut self) {
        self.intervals.push((self.start.elapsed().as_secs_f64(), self.top));
        for track in self.by_place.values_mut() {
            track.past.push(track.at(self.top_number));
        }
        self.events = 0;
        if self.intervals.len() == MOST_INTERVALS {
            self.merge_neighbours();
        }
    }

    fn merge_neighbours(&mut self) {
        let higher = |first: usize| {
            first + usize::from(self.intervals[first + 1].1 > self.intervals[first].1)
        };
        let kept: Vec<_> = (0..MOST_INTERVALS).step_by(2).map(higher).collect();
        for track in self.by_place.values_mut() {
            track.past = kept.iter().map(|&index| track.past[index]).collect();
        }
        let merged = |&index: &usize| (self.intervals[index | 1].0, self.intervals[index].1);
        self.intervals = kept.iter().map(merged).collect();
        self.events_per_interval *= 2;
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
