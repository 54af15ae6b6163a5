//! All that the pager's threads share, and its one lock.
//!
//! The accounts' locks may be taken under it, and never the other way round. Its holder never needs
//! the GIL, and touches a block's memory only to move it.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::disk::Files;
use super::forecast::Forecast;
use super::group::Group;
use super::guard::Listed;
use super::job::{Job, Member, Others};
use super::published;
use super::spares::Spares;
use super::table::Table;
use crate::os::bell::Bell;
use crate::thresholds::{MOST_RESIDENT_BLOCKS, PAGED_BLOCK, PAUSE_AFTER_FAILURE};

static PAGER: Mutex<Option<Pager>> = Mutex::new(None);

/// Rings when a move ends, or memory is freed or unpinned.
pub static PROGRESS: Bell = Bell::new();
pub static WORKERS: Bell = Bell::new();
pub static WATCHER: Bell = Bell::new();

pub struct Pager {
    pub table: Table,
    pub spares: Spares,
    pub forecast: Forecast,
    pub files: Files,
    pub job: Option<(&'static Job, &'static Member)>,
    /// Those that are open.
    pub groups: Vec<Arc<Group>>,
    /// The program's mapped files that have blocks in them.
    pub mappings: Vec<Mapping>,
    pub gauge: Gauge,
    pub blocks_made: u64,
    /// The most that has been counted since the pager was last idle.
    pub peak: usize,
    /// What a thread is making room for. Only one does at a time, and the others are queued.
    pub claimed: usize,
    pub queued: usize,
    /// The forecast's time when the job last had more blocks than room.
    pub overflowed_at: Option<u64>,
    /// Writing ahead pauses after a failure. It is reported when a write is needed.
    pub failed_at: Option<Instant>,
    /// When mapped data files may next be looked for.
    pub data_files_due: Instant,
    pub is_forking: bool,
    pub has_watcher: bool,
    pub workers: usize,
    /// Turns the watching of operators on or off.
    pub switch: fn(bool),
    pub is_watching_operators: bool,
}

pub struct Mapping {
    pub range: Range<usize>,
    /// Whether none of it has been unmapped.
    pub is_whole: bool,
    pub _listed: Listed,
}

/// The latest look at the process.
pub struct Gauge {
    pub at: Instant,
    /// Its resident bytes that no block counts.
    pub fixed: usize,
    /// The least that `fixed` has been since blocks were last surveyed.
    pub surveyed: usize,
    /// What `fixed` is about to be, by the requests to `malloc`, and since when.
    pub promised: (usize, Instant),
    pub others: Others,
}

impl Pager {
    fn new() -> Self {
        let now = Instant::now();
        Self {
            table: Table::default(),
            spares: Spares::default(),
            forecast: Forecast::new(),
            files: Files::default(),
            job: None,
            groups: Vec::new(),
            mappings: Vec::new(),
            gauge: Gauge {
                at: now,
                fixed: 0,
                surveyed: usize::MAX,
                promised: (0, now),
                others: Others::default(),
            },
            blocks_made: 0,
            peak: 0,
            claimed: 0,
            queued: 0,
            overflowed_at: None,
            failed_at: None,
            data_files_due: now,
            is_forking: false,
            has_watcher: false,
            workers: 0,
            switch: |_| {},
            is_watching_operators: false,
        }
    }

    pub fn limit(&self) -> Option<usize> {
        self.job?.0.limit()
    }

    pub fn has_just_failed(&self) -> bool {
        self.failed_at.is_some_and(|failure| failure.elapsed() < PAUSE_AFTER_FAILURE)
    }

    /// Whether a limit applies, or blocks are out.
    pub fn is_needed(&self) -> bool {
        let has_limit = |group: &Arc<Group>| group.limit < usize::MAX;
        self.limit().is_some() || self.groups.iter().any(has_limit) || self.table.sums().extents > 0
    }

    pub fn watch_operators_if_needed(&mut self) {
        if self.is_needed() != self.is_watching_operators {
            self.is_watching_operators = self.is_needed();
            (self.switch)(self.is_watching_operators);
        }
    }

    /// Call it when a limit begins or ends.
    pub fn publish_limits(&self) {
        let limits = self.groups.iter().map(|group| group.limit).chain(self.limit());
        limits.for_each(|limit| _ = published::SMALLEST.fetch_min(smallest_block(limit), Relaxed));
        published::LIMIT.store(self.limit().unwrap_or(0), Relaxed);
    }
}

/// Each block is a mapping, and the kernel limits those. So the smallest grows with the limit.
pub fn smallest_block(limit: usize) -> usize {
    (limit / MOST_RESIDENT_BLOCKS).clamp(*PAGED_BLOCK.start(), *PAGED_BLOCK.end())
}

pub struct Locked {
    guard: Option<MutexGuard<'static, Option<Pager>>>,
    /// Whether it keeps the lock even through a move.
    pub is_held: bool,
}

pub fn lock() -> Locked {
    Locked { guard: Some(guard()), is_held: false }
}

fn guard() -> MutexGuard<'static, Option<Pager>> {
    let mut guard = PAGER.lock().unwrap_or_else(PoisonError::into_inner);
    guard.get_or_insert_with(Pager::new);
    guard
}

impl Locked {
    pub fn unlocked<R>(&mut self, work: impl FnOnce() -> R) -> R {
        if self.is_held {
            return work();
        }
        self.guard = None;
        let result = work();
        self.guard = Some(guard());
        result
    }

    pub fn wait(&mut self, bell: &Bell, longest: Duration) {
        let rings = bell.rings();
        self.unlocked(|| bell.wait(rings, longest));
    }

    pub fn wait_while(&mut self, is_busy: impl Fn(&Pager) -> bool) {
        while is_busy(self) {
            self.wait(&PROGRESS, Duration::from_millis(100));
        }
    }
}

impl Deref for Locked {
    type Target = Pager;

    fn deref(&self) -> &Pager {
        self.guard.as_ref().and_then(|it| it.as_ref()).expect("it is locked")
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Pager {
        self.guard.as_mut().and_then(|it| it.as_mut()).expect("it is locked")
    }
}
