//! Says when each block will next be used, from what happened at the same point of the last pass.
//!
//! Nobody says where a pass starts. The log of past uses has a *cursor*, at the use that matches
//! the present one, and moves on with each use. A block that outlives a pass, such as a weight,
//! sets it right: the last time that this operator had this block is where we are now.
//!
//! Time is counted in the bytes that operators go through. A wrong forecast costs only time.

use crate::thresholds::{FORECAST_ANCHORS, FORECAST_SKIP, LOGGED_USES};

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Use {
    Read,
    Write,
    Free,
}

/// An operator, and the place among its arguments. It leaves out sizes, which vary with the batch.
pub type Signature = u32;

pub struct Forecast {
    /// A ring of the latest uses.
    log: Vec<Event>,
    count: u64,
    cursor: Option<u64>,
    /// How many uses in a row have not matched.
    misses: u64,
    now: u64,
    period: u64,
}

struct Event {
    signature: Signature,
    /// The position of its block's first use, which names the block.
    birth: u64,
    time: u64,
    duration: u64,
    next: Option<(u64, Use)>,
}

/// What is known of one block's uses.
#[derive(Clone)]
pub struct History {
    birth: Option<u64>,
    last: Option<u64>,
    /// Where it last had each of a few signatures, oldest first.
    anchors: Vec<(Signature, u64)>,
    /// The time of its next use if one is `expected`, and otherwise of its last.
    pub due: u64,
    pub expected: Option<Use>,
}

impl Forecast {
    pub fn new() -> Self {
        // So that the log never grows in the middle of an allocation. Only what is used takes memory.
        let log = Vec::with_capacity(LOGGED_USES);
        Self { log, count: 0, cursor: None, misses: 0, now: 0, period: 0 }
    }

    pub fn now(&self) -> u64 {
        self.now
    }

    /// How long a pass takes, or zero if none has repeated yet.
    pub fn period(&self) -> u64 {
        self.period
    }

    pub fn new_history(&self) -> History {
        History { birth: None, last: None, anchors: Vec::new(), due: self.now, expected: None }
    }

    /// Whether the block was made less than a pass ago, as far as can be told.
    pub fn is_of_this_pass(&self, history: &History) -> bool {
        history.birth.zip(self.cursor).is_some_and(|(birth, cursor)| birth > cursor)
    }

    /// For a caller that knows that a pass starts now, and where its last one did. Returns this
    /// one's place.
    pub fn begin_pass(&mut self, last: Option<u64>) -> u64 {
        if last.is_some_and(|last| self.event(last).is_some()) {
            (self.cursor, self.misses) = (last, 0);
        }
        self.count
    }

    pub fn note(&mut self, history: &mut History, signature: Signature, kind: Use, bytes: usize) {
        self.note_next(history, kind);
        let (position, time) = (self.count, self.now);
        let birth = *history.birth.get_or_insert(position);
        let twin = self.find_twin(history, signature).and_then(|twin| self.event(twin));
        let next = twin.and_then(|twin| twin.next.map(|(then, kind)| (then - twin.time, kind)));
        // By the twin's size, so that a smaller batch leaves the other forecasts right.
        let duration = twin.map_or(bytes as u64, |twin| twin.duration);
        self.period = twin.map_or(self.period, |twin| time - twin.time);

        self.push(Event { signature, birth, time, duration, next: None });
        history.last = Some(position);
        history.anchors.retain(|anchor| anchor.0 != signature);
        if history.anchors.len() == FORECAST_ANCHORS {
            history.anchors.remove(0);
        }
        history.anchors.push((signature, position));
        history.due = time + next.map_or(duration, |next| next.0);
        history.expected = next.map(|next| next.1);
    }

    /// The block has been used by no operator that we saw.
    pub fn note_touch(&mut self, history: &mut History, bytes: usize) {
        if history.expected.is_none() || history.due < self.now {
            self.now += bytes as u64;
        }
        (history.due, history.expected) = (self.now, None);
    }

    pub fn note_next(&mut self, history: &History, kind: Use) {
        if let Some(index) = history.last.and_then(|last| self.index(last)) {
            self.log[index].next = Some((self.now, kind));
        }
    }

    /// The position of the use that this one repeats. It also moves the cursor.
    fn find_twin(&mut self, history: &History, signature: Signature) -> Option<u64> {
        let birth = history.birth?;
        let cursor = self.cursor.filter(|_| self.misses < FORECAST_SKIP);
        // A block that is younger than the cursor stands for another of the last pass.
        let is_young = cursor.is_some_and(|cursor| birth > cursor);
        let is_twin = |&position: &u64| {
            self.event(position)
                .is_some_and(|it| it.signature == signature && (is_young || it.birth == birth))
        };
        let ahead = cursor.and_then(|cursor| (cursor..cursor + FORECAST_SKIP).find(is_twin));
        let anchor = history.anchors.iter().find(|it| it.0 == signature && !is_young);
        let twin = ahead.or(anchor.map(|it| it.1).filter(is_twin));
        match twin {
            Some(twin) => (self.cursor, self.misses) = (Some(twin + 1), 0),
            None => self.misses += 1,
        }
        twin
    }

    fn push(&mut self, event: Event) {
        self.now += event.duration;
        match self.log.get_mut(self.count as usize % LOGGED_USES) {
            Some(oldest) => *oldest = event,
            None => self.log.push(event),
        }
        self.count += 1;
    }

    fn event(&self, position: u64) -> Option<&Event> {
        self.index(position).map(|index| &self.log[index])
    }

    fn index(&self, position: u64) -> Option<usize> {
        let is_logged = position < self.count && self.count - position <= LOGGED_USES as u64;
        is_logged.then_some(position as usize % LOGGED_USES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LAYERS: usize = 40;

    /// A training step of like layers. Returns how many of its uses came just when they were due.
    fn step(forecast: &mut Forecast, weights: &mut [History], batch: usize, extra: usize) -> usize {
        let mut on_time = 0;
        let mut note = |forecast: &mut Forecast, history: &mut History, signature, kind, bytes| {
            on_time += usize::from(history.expected == Some(kind) && history.due == forecast.now());
            forecast.note(history, signature, kind, bytes);
        };
        for _ in 0..extra {
            note(forecast, &mut forecast.new_history(), 9, Use::Write, 0);
        }
        let mut activations = Vec::new();
        for weight in weights.iter_mut() {
            note(forecast, weight, 1, Use::Read, 100);
            activations.push(forecast.new_history());
            note(forecast, activations.last_mut().unwrap(), 2, Use::Write, batch);
        }
        for (weight, mut activation) in weights.iter_mut().zip(activations).rev() {
            note(forecast, weight, 3, Use::Read, 100);
            note(forecast, &mut activation, 4, Use::Read, batch);
            forecast.note_next(&activation, Use::Free);
        }
        weights.iter_mut().for_each(|weight| note(forecast, weight, 5, Use::Write, 100));
        on_time
    }

    #[test]
    fn passes_are_found_though_batches_vary_and_other_work_comes_between() {
        let mut forecast = Forecast::new();
        let mut weights = vec![forecast.new_history(); LAYERS];
        let mut run = |batch, extra| step(&mut forecast, &mut weights, batch, extra);
        assert_eq!(run(10, 0), 0);
        // The second pass cannot know yet that a third will follow its last uses.
        assert_eq!(run(10, 0), 3 * LAYERS);
        for (batch, extra) in [(10, 0), (3, 0), (25, 2), (10, 1000), (10, 0)] {
            assert_eq!(run(batch, extra), 4 * LAYERS, "{batch} {extra}");
        }
    }

    #[test]
    fn a_pass_longer_than_the_log_gets_no_forecast() {
        let mut forecast = Forecast::new();
        let mut weights = vec![forecast.new_history(); LAYERS];
        let on_time = [(); 3].map(|()| step(&mut forecast, &mut weights, 10, LOGGED_USES));
        assert_eq!(on_time, [0; 3]);
    }
}
