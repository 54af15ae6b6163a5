//! The state that threads share, its lock, and the thread that returns idle pages.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{thread, time::Duration};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::slabs::Slabs;
use super::spans::{PAGE, Spans};
use super::{Tag, spare};
use crate::os::{memory, process};

/// A page goes back at the second sweep after it was freed.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
const SMALLEST_REGION: usize = 256 << 20;
/// Spans count pages in 32 bits.
const LARGEST_REGION: usize = 4 << 40;

pub(super) struct Heap {
    pub(super) small: Slabs,
    pub(super) large: Spans,
    /// The tags of blocks that came from the system allocator.
    pub(super) system_tags: FxHashMap<usize, Tag>,
}

// SAFETY: empty regions, which `reserve` replaces.
static HEAP: Mutex<Heap> = Mutex::new(unsafe {
    Heap {
        small: Slabs::new(Spans::new(0, 0)),
        large: Spans::new(0, 0),
        system_tags: FxHashMap::with_hasher(FxBuildHasher),
    }
});

static SWEEPING: AtomicBool = AtomicBool::new(false);

// From `BASE` on: the small region and the large one, each `REGION` bytes long, then a tag for each
// page of the large one.
static BASE: AtomicUsize = AtomicUsize::new(0);
static REGION: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn is_small(address: usize) -> bool {
    REGION.load(Acquire) > address.wrapping_sub(BASE.load(Relaxed))
}

#[inline]
pub(super) fn contains(address: usize) -> bool {
    2 * REGION.load(Acquire) > address.wrapping_sub(BASE.load(Relaxed))
}

#[inline]
pub(super) fn large_base() -> usize {
    REGION.load(Acquire) + BASE.load(Relaxed)
}

#[inline]
pub(super) fn large_tag(block: usize) -> *mut Tag {
    ((large_base() + REGION.load(Relaxed)) as *mut Tag).wrapping_add((block - large_base()) / PAGE)
}

pub(super) fn lock() -> MutexGuard<'static, Heap> {
    static START: Once = Once::new();
    START.call_once(|| {
        process::at_fork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        reserve();
    });
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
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
pub(super) fn keep_sweeping() {
    if !SWEEPING.load(SeqCst) && !SWEEPING.swap(true, SeqCst) {
        let has_started =
            process::spawn_background("torcharena-trim", sweep_while_idle_pages_remain);
        SWEEPING.fetch_and(has_started, SeqCst);
    }
}

impl Heap {
    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        spare::collect(self);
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
            if !spare::collect(&mut heap) || SWEEPING.swap(true, SeqCst) {
                return;
            }
        }
    }
}

fn reserve() {
    // Under `RLIMIT_AS` a reservation would use up what the rest of the program needs.
    if memory::address_space_is_limited() {
        return;
    }
    let mut region = (2 * memory::physical_memory()).next_power_of_two().min(LARGEST_REGION);
    while region >= SMALLEST_REGION {
        let tags = region / PAGE * size_of::<Tag>();
        // SAFETY: the tags are the end of the new reservation.
        let has_tags = |base: &usize| unsafe { memory::commit(base + 2 * region, tags) };
        if let Some(base) = memory::reserve(2 * region + tags).filter(has_tags) {
            memory::advise_huge_pages(base + 2 * region, tags, false);
            // Small blocks get small pages, so that one survivor does not hold a huge one.
            memory::advise_huge_pages(base, region, false);
            memory::advise_huge_pages(base + region, region, true);
            let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the two halves of a new reservation.
            unsafe {
                heap.small = Slabs::new(Spans::new(base, region));
                heap.large = Spans::new(base + region, region);
            }
            BASE.store(base, Relaxed);
            REGION.store(region, Release);
            return;
        }
        region /= 2;
    }
}

thread_local! {
    /// Held across `fork`, so that the child inherits neither a taken lock nor a half-made change.
    static FORK_GUARD: Cell<Option<ManuallyDrop<MutexGuard<'static, Heap>>>> =
        const { Cell::new(None) };
}

extern "C" fn before_fork() {
    FORK_GUARD.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn after_fork_in_parent() {
    drop(FORK_GUARD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn after_fork_in_child() {
    SWEEPING.store(false, SeqCst);
    after_fork_in_parent();
}
