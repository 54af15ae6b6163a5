//! The state that threads share, its lock, and the thread that returns idle pages.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::large::Layout;
use super::spare;
use super::store::Store;
use crate::budget::Charge;
use crate::os::process::spawn_background;
use crate::thresholds::SWEEP_PERIOD;

pub(super) struct Heap {
    pub(super) store: Store,
    /// The tags of blocks that came from the system allocator.
    pub(super) system_tags: FxHashMap<usize, Charge>,
}

static HEAP: Mutex<Heap> =
    Mutex::new(Heap { store: Store::new(), system_tags: FxHashMap::with_hasher(FxBuildHasher) });

static SWEEPING: AtomicBool = AtomicBool::new(false);

pub(super) fn lock() -> MutexGuard<'static, Heap> {
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub(super) fn take_large(bytes: usize) -> Option<usize> {
    let layout = Layout::of(bytes)?;
    let start = spare::take(layout.len).or_else(|| lock().with_spares().take(layout.len))?;
    Some(layout.block_in(start))
}

#[inline(always)]
pub(super) fn give_large(block: usize, bytes: usize) {
    if let Some(span) = Layout::of(bytes).and_then(|it| spare::replace(it.span_of(block))) {
        lock().store.give(span);
    }
    keep_sweeping();
}

/// Runs `work`, which frees something, and sees to it that idle pages will be swept.
#[inline]
pub(super) fn freeing<R>(work: impl FnOnce(&mut Heap) -> R) -> R {
    let result = work(&mut lock());
    keep_sweeping();
    result
}

/// Call it after each free.
#[inline]
fn keep_sweeping() {
    if !SWEEPING.load(SeqCst) {
        start_sweeper();
    }
}

#[cold]
fn start_sweeper() {
    if !SWEEPING.swap(true, SeqCst) {
        let has_started = spawn_background(c"torcharena-trim", sweep_while_idle_pages_remain);
        SWEEPING.fetch_and(has_started, SeqCst);
    }
}

/// For the child of a `fork`, which inherits no thread. Its next free starts one.
pub(super) fn forget_sweeper() {
    SWEEPING.store(false, SeqCst);
}

impl Heap {
    /// The store, once it knows of every span that is free.
    #[inline]
    pub(super) fn with_spares(&mut self) -> &mut Store {
        collect_spares(&mut self.store);
        &mut self.store
    }

    pub(super) fn take_small(&mut self, class: usize) -> Option<usize> {
        self.store.take_small(class, |store| _ = collect_spares(store))
    }
}

fn collect_spares(store: &mut Store) -> bool {
    spare::collect(|span| store.give(span))
}

fn sweep_while_idle_pages_remain() {
    loop {
        thread::sleep(SWEEP_PERIOD);
        let mut heap = lock();
        if !heap.with_spares().tick() {
            SWEEPING.store(false, SeqCst);
            // A span may have reached its slot just now, from a thread that saw us still at work.
            if !collect_spares(&mut heap.store) || SWEEPING.swap(true, SeqCst) {
                return;
            }
        }
    }
}
