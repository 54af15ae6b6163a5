//! The state that threads share, its lock, and the thread that returns idle pages.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::{thread, time::Duration};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Tag;
use super::slabs::Slabs;
use super::spans::Spans;
use crate::os::{memory, process};

/// A page goes back at the second sweep after it was freed.
const SWEEP_PERIOD: Duration = Duration::from_secs(1);
const SMALLEST_REGION: usize = 256 << 20;
/// Spans count pages in 32 bits.
const LARGEST_REGION: usize = 4 << 40;

pub(super) struct Heap {
    pub(super) small: Slabs,
    pub(super) large: Spans,
    /// The tags of large blocks, and of blocks that came from the system allocator.
    pub(super) tags: FxHashMap<Hidden, Tag>,
    sweeping: bool,
}

/// An address that a leak checker does not take for a pointer.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Hidden(usize);

impl From<usize> for Hidden {
    fn from(address: usize) -> Self {
        Self(!address)
    }
}

// SAFETY: empty regions, which `reserve` replaces.
static HEAP: Mutex<Heap> = Mutex::new(unsafe {
    Heap {
        small: Slabs::new(Spans::new(0, 0)),
        large: Spans::new(0, 0),
        tags: FxHashMap::with_hasher(FxBuildHasher),
        sweeping: false,
    }
});

// The small region starts at `BASE` and the large one follows it. Each is `REGION` bytes long.
static BASE: AtomicUsize = AtomicUsize::new(0);
static REGION: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub(super) fn is_small(address: usize) -> bool {
    address.wrapping_sub(BASE.load(Relaxed)) < REGION.load(Relaxed)
}

#[inline]
pub(super) fn contains(address: usize) -> bool {
    address.wrapping_sub(BASE.load(Relaxed)) < 2 * REGION.load(Relaxed)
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
    let mut heap = lock();
    let result = work(&mut heap);
    if !std::mem::replace(&mut heap.sweeping, true) {
        drop(heap);
        if !process::spawn_background("torcharena-trim", sweep_while_idle_pages_remain) {
            lock().sweeping = false;
        }
    }
    result
}

impl Heap {
    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        self.small.spans.sweep(everything) | self.large.sweep(everything)
    }
}

fn sweep_while_idle_pages_remain() {
    loop {
        thread::sleep(SWEEP_PERIOD);
        let mut heap = lock();
        if !heap.sweep(false) {
            heap.sweeping = false;
            return;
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
        if let Some(base) = memory::reserve(2 * region) {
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
            REGION.store(region, std::sync::atomic::Ordering::Release);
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
    if let Some(mut heap) = FORK_GUARD.take().map(ManuallyDrop::into_inner) {
        heap.sweeping = false;
    }
}
