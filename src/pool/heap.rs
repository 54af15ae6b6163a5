//! The state that threads share, its lock, and the thread that returns idle pages.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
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

pub(super) fn lock() -> MutexGuard<'static, Heap> {
    static START: Once = Once::new();
    START.call_once(|| {
        process::at_fork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child));
        if let Some([small, large]) = regions::reserve() {
            let mut heap = HEAP.lock().unwrap_or_else(PoisonError::into_inner);
            (heap.small, heap.large) = (Slabs::new(small), large);
        }
    });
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

#[inline]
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
    if !SWEEPING.load(SeqCst) && !SWEEPING.swap(true, SeqCst) {
        let has_started =
            process::spawn_background("torcharena-trim", sweep_while_idle_pages_remain);
        SWEEPING.fetch_and(has_started, SeqCst);
    }
}

impl Heap {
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
