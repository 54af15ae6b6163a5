//! Which storages the last pass of a line had to move out.
//!
//! A pass cannot know that it will not fit until it reaches its limit, and by then the bus has sat
//! idle. But if it saves what the last pass saved, it will have to move what that one moved.

use std::mem;
use std::sync::Arc;

use crate::budget::Device;
use crate::thresholds::LONGEST_PASS;

#[derive(Clone, Copy)]
struct Save {
    bytes: usize,
    has_moved: bool,
}

/// One device's storages, in the order in which a pass first saved them.
#[derive(Default)]
pub(super) struct LastPass {
    limit: usize,
    /// The most that it was found to have room for.
    ceiling: usize,
    saves: Vec<Save>,
}

/// What a pass leaves to the next, for the devices on which it moved anything.
#[derive(Clone, Default)]
pub struct LastPasses {
    pub(super) by_device: Vec<(Device, Arc<LastPass>)>,
}

/// Follows the last pass for as long as this one matches it, and takes notes for the next.
pub(super) struct Learner {
    last: Option<Arc<LastPass>>,
    this: LastPass,
}

impl Learner {
    pub(super) fn new(lessons: &LastPasses, device: Device, limit: usize) -> Self {
        let last = lessons.by_device.iter().find(|it| it.0 == device && it.1.limit == limit);
        Self { last: last.map(|it| it.1.clone()), this: LastPass { limit, ..LastPass::default() } }
    }

    /// What the pass can expect to have room for.
    pub(super) fn ceiling(&self) -> usize {
        self.last.as_ref().map_or(self.this.limit, |last| last.ceiling)
    }

    /// Returns the storage's place in the pass, and whether its twin in the last pass moved out.
    pub(super) fn saved(&mut self, bytes: usize) -> (usize, bool) {
        let place = self.this.saves.len();
        let twin = self.last.as_ref().and_then(|last| last.saves.get(place)).copied();
        let twin = twin.filter(|twin| twin.bytes == bytes);
        if twin.is_none() {
            self.last = None;
        }
        if place < LONGEST_PASS {
            self.this.saves.push(Save { bytes, has_moved: false });
        }
        (place, twin.is_some_and(|twin| twin.has_moved))
    }

    pub(super) fn moved(&mut self, place: usize) {
        if let Some(save) = self.this.saves.get_mut(place) {
            save.has_moved = true;
        }
    }

    pub(super) fn is_following(&self) -> bool {
        self.last.is_some()
    }

    /// `None` if nothing moved.
    pub(super) fn finish(&mut self, ceiling: usize) -> Option<LastPass> {
        let (limit, saves) = (self.this.limit, mem::take(&mut self.this.saves));
        self.last = None;
        saves.iter().any(|it| it.has_moved).then_some(LastPass { limit, ceiling, saves })
    }

    /// Ends this pass, and has the next follow it.
    pub(super) fn start_again(&mut self, ceiling: usize) {
        self.last = self.finish(ceiling).map(Arc::new);
    }
}
