//! The blocks that one arena with `spill` has made, and its figures.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub struct Group {
    /// The largest number for none.
    pub limit: usize,
    /// The size of the process at which its blocks move whatever the limit.
    pub auto: usize,
    pub folder: Option<PathBuf>,
    pub is_open: AtomicBool,
    /// What the arena's limit counts now, small blocks included.
    pub live: AtomicUsize,
    /// The most that `live` can be. Another limit may make that less than the arena's own.
    pub ceiling: AtomicUsize,
    /// An allocation that room is being made for, which reading ahead must not take.
    pub wanted: AtomicUsize,
    pub moved: AtomicUsize,
}

impl Group {
    pub fn new(limit: usize, auto: usize, folder: Option<PathBuf>) -> Self {
        let (is_open, ceiling) = (true.into(), limit.into());
        Self { limit, auto, folder, is_open, ceiling, ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }
}
