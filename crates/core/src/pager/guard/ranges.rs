//! A set of address ranges that any thread or signal handler can add to and search.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::os::process::thread_id;

pub struct Ranges<const CAPACITY: usize> {
    slots: [Slot; CAPACITY],
    /// No slot from here on has ever been taken.
    used: AtomicUsize,
}

/// It is free while `start` is zero, and overlaps nothing while `end` is.
struct Slot {
    start: AtomicUsize,
    end: AtomicUsize,
    thread: AtomicUsize,
}

/// Takes its range out of the set as it goes.
pub struct Listed(&'static Slot);

impl<const CAPACITY: usize> Ranges<CAPACITY> {
    pub const fn new() -> Self {
        Self { slots: [const { Slot::new() }; CAPACITY], used: AtomicUsize::new(0) }
    }

    /// `None` if the set is full. Of two threads that each add a range and then search for the
    /// other's, at least one finds it.
    pub fn add(&'static self, range: &Range<usize>) -> Option<Listed> {
        let take = |slot: &Slot| {
            slot.start.load(SeqCst) == 0
                && slot.start.compare_exchange(0, range.start.max(1), SeqCst, SeqCst).is_ok()
        };
        let index = self.slots.iter().position(take)?;
        self.used.fetch_max(index + 1, SeqCst);
        self.slots[index].thread.store(thread_id(), SeqCst);
        self.slots[index].end.store(range.end, SeqCst);
        Some(Listed(&self.slots[index]))
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.overlapping(range).next().is_some()
    }

    /// As [`Self::overlaps`], without the ranges that this thread added.
    pub fn overlaps_anothers(&self, range: &Range<usize>) -> bool {
        self.overlapping(range).any(|slot| slot.thread.load(SeqCst) != thread_id())
    }

    /// Takes out a range whose [`Listed`] was forgotten.
    pub fn remove(&self, start: usize) {
        self.taken().iter().filter(|slot| slot.start.load(SeqCst) == start).for_each(Slot::free);
    }

    /// Only for a process that has no other thread.
    pub fn clear(&self) {
        self.taken().iter().for_each(Slot::free);
    }

    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Slot> {
        let Range { start, end } = *range;
        let overlaps = move |slot: &&Slot| {
            (1..end).contains(&slot.start.load(SeqCst)) && start < slot.end.load(SeqCst)
        };
        self.taken().iter().filter(overlaps)
    }

    fn taken(&self) -> &[Slot] {
        &self.slots[..self.used.load(SeqCst)]
    }
}

impl Slot {
    const fn new() -> Self {
        Self { start: AtomicUsize::new(0), end: AtomicUsize::new(0), thread: AtomicUsize::new(0) }
    }

    fn free(&self) {
        self.end.store(0, SeqCst);
        self.start.store(0, SeqCst);
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.free();
    }
}
