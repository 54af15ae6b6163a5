//! The large block that each thread freed last, within reach of that thread without the lock.
//!
//! Unlike a cache of small blocks, a slot can be emptied by any thread, so it holds nothing back.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::heap::{self, Heap};
use super::spans::PAGE;

/// Threads beyond this many share slots, which costs them only speed.
const SLOTS: usize = 16;

/// A span's first page and its count of pages, or zero. Each has a cache line to itself.
#[repr(align(128))]
struct Slot(AtomicU64);

static SPARES: [Slot; SLOTS] = [const { Slot(AtomicU64::new(0)) }; SLOTS];

#[inline]
fn own_slot() -> &'static AtomicU64 {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static INDEX: Cell<usize> = const { Cell::new(SLOTS) };
    }
    if INDEX.get() == SLOTS {
        INDEX.set(THREADS.fetch_add(1, Relaxed) % SLOTS);
    }
    &SPARES[INDEX.get()].0
}

/// The address and the length in bytes.
fn unpack(span: u64) -> (usize, usize) {
    (heap::large_base() + (span >> 32) as usize * PAGE, span as u32 as usize * PAGE)
}

#[inline]
pub(super) fn take(bytes: usize) -> Option<usize> {
    let slot = own_slot();
    let span = slot.load(Relaxed);
    let (address, len) = unpack(span);
    if len / PAGE == bytes.div_ceil(PAGE) && slot.compare_exchange(span, 0, SeqCst, Relaxed).is_ok()
    {
        return Some(address);
    }
    let mut heap = heap::lock();
    collect(&mut heap);
    heap.large.take(bytes)
}

#[inline]
pub(super) fn give(address: usize, bytes: usize) {
    let span = ((address - heap::large_base()) / PAGE) << 32 | bytes.div_ceil(PAGE);
    let displaced = own_slot().swap(span as u64, SeqCst);
    if displaced != 0 {
        let (address, len) = unpack(displaced);
        heap::lock().large.give(address, len);
    }
    heap::keep_sweeping();
}

/// Empties every slot into the heap, and says whether any held a span.
pub(super) fn collect(heap: &mut Heap) -> bool {
    let held = SPARES.iter().filter(|slot| slot.0.load(SeqCst) != 0);
    let spans = held.map(|slot| slot.0.swap(0, SeqCst)).filter(|&span| span != 0).map(unpack);
    spans.map(|(address, len)| heap.large.give(address, len)).count() > 0
}
