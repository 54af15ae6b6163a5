//! The state that threads share, its lock, and the thread that returns idle pages.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{thread, time::Duration};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::slabs::Slabs;
use super::spans::Spans;
use super::{regions, spare};
use crate::budget::Charge;
use crate::os::process;

/// A page goes back at the second sweep after it was freed.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

pub(super) struct Heap {
    pub(super) small: Slabs,
    pub(super) large: Spans,
    /// The tags of blocks that came from the system allocator.
    pub(super) system_tags: FxHashMap<usize, Charge>,
    has_asked_for_regions: bool,
}

// SAFETY: empty regions, which `reserve` replaces.
static HEAP: Mutex<Heap> = Mutex::new(unsafe {
    Heap {
        small: Slabs::new(Spans::new(0, 0)),
        large: Spans::new(0, 0),
        system_tags: FxHashMap::with_hasher(FxBuildHasher),
        has_asked_for_regions: false,
    }
});

static SWEEPING: AtomicBool = AtomicBool::new(false);

/// The first call reserves the regions. It does so under the lock, which `fork` waits for.
pub(super) fn lock() -> MutexGuard<'static, Heap> {
    let mut heap = lock_as_it_is();
    if !heap.has_asked_for_regions {
        heap.reserve();
    }
    heap
}

/// As [`lock`], but a process that never uses the pool reserves nothing.
pub(super) fn lock_as_it_is() -> MutexGuard<'static, Heap> {
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub(super) fn take_large(bytes: usize) -> Option<usize> {
    spare::take(bytes).or_else(|| {
        let mut heap = lock();
        spare::collect(&mut heap.large);
        heap.large.take(bytes)
    })
}

#[inline(always)]
pub(super) fn give_large(address: usize, bytes: usize) {
    if let Some((address, len)) = spare::replace(address, bytes) {
        lock().large.give(address, len);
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
        let has_started =
            process::spawn_background(c"torcharena-trim", sweep_while_idle_pages_remain);
        SWEEPING.fetch_and(has_started, SeqCst);
    }
}

/// For the child of a `fork`, which inherits no thread. Its next free starts one.
pub(super) fn forget_sweeper() {
    SWEEPING.store(false, SeqCst);
}

impl Heap {
    #[cold]
    fn reserve(&mut self) {
        self.has_asked_for_regions = true;
        if let Some([small, large]) = regions::reserve() {
            (self.small, self.large) = (Slabs::new(small), large);
        }
    }

    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        spare::collect(&mut self.large);
        self.small.spans.sweep(everything) | self.large.sweep(everything)
    }
}

fn sweep_while_idle_pages_remain() {
    loop {
        thread::sleep(SWEEP_PERIOD);
        let mut heap = lock();
        if !heap.sweep(false) {
            SWEEPING.store(false, SeqCst);
            // A span may have reached its slot just now, from a thread that saw us still at work.
            if !spare::collect(&mut heap.large) || SWEEPING.swap(true, SeqCst) {
                return;
            }
        }
    }
}
