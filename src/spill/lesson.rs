//! What one pass of a line teaches the next: which of its storages had to move out.
//!
//! A pass cannot know that it will not fit until it reaches its limit, and by then the disk has sat
//! idle. But if it saves what the last pass saved, it will have to move what that one moved.

use std::mem;
use std::sync::Arc;

use super::disk::Experience;
use crate::budget::Device;

/// An arena around a whole training run saves without end.
const LONGEST: usize = 1 << 16;

#[derive(Clone, Copy)]
struct Save {
    bytes: usize,
    has_moved: bool,
}

/// One device's storages, in the order in which a pass first saved them.
#[derive(Default)]
pub(super) struct Lesson {
    limit: usize,
    saves: Vec<Save>,
}

/// A pass's lessons, for the devices on which it moved anything.
#[derive(Clone, Default)]
pub(crate) struct Lessons {
    pub(super) by_device: Vec<(Device, Arc<Lesson>)>,
    pub(super) disk: Experience,
}

/// Follows the last pass for as long as this one matches it, and takes notes for the next.
pub(super) struct Learner {
    last: Option<Arc<Lesson>>,
    this: Lesson,
}

impl Learner {
    pub(super) fn new(lessons: &Lessons, device: Device, limit: usize) -> Self {
        let last = lessons.by_device.iter().find(|it| it.0 == device && it.1.limit == limit);
        Self { last: last.map(|it| it.1.clone()), this: Lesson { limit, saves: Vec::new() } }
    }

    /// Returns the storage's place in the pass, and whether its twin in the last pass moved out.
    pub(super) fn saved(&mut self, bytes: usize) -> (usize, bool) {
        let place = self.this.saves.len();
        let twin = self.last.as_ref().and_then(|last| last.saves.get(place)).copied();
        let twin = twin.filter(|twin| twin.bytes == bytes);
        if twin.is_none() {
            self.last = None;
        }
        if place < LONGEST {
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
    pub(super) fn finish(&mut self) -> Option<Lesson> {
        self.last = None;
        Some(mem::take(&mut self.this)).filter(|this| this.saves.iter().any(|it| it.has_moved))
    }
}
