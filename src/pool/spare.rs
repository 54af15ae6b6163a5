//! The large block that each thread freed last, within reach of that thread without the lock.
//!
//! Unlike a cache of small blocks, a slot can be emptied by any thread, so it holds nothing back.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::regions;
use super::spans::{PAGE, Spans};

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
    (regions::large_base() + (span >> 32) as usize * PAGE, span as u32 as usize * PAGE)
}

/// This thread's spare block, if it has just the pages that `bytes` need.
#[inline]
pub(super) fn take(bytes: usize) -> Option<usize> {
    let slot = own_slot();
    let span = slot.load(Relaxed);
    let (address, len) = unpack(span);
    let fits = len / PAGE == bytes.div_ceil(PAGE);
    (fits && slot.compare_exchange(span, 0, SeqCst, Relaxed).is_ok()).then_some(address)
}

/// Returns the address and length of the block that was there before.
#[inline]
pub(super) fn replace(address: usize, bytes: usize) -> Option<(usize, usize)> {
    let span = ((address - regions::large_base()) / PAGE) << 32 | bytes.div_ceil(PAGE);
    Some(own_slot().swap(span as u64, SeqCst)).filter(|&displaced| displaced != 0).map(unpack)
}

/// Empties every slot into `large`, and says whether any held a span.
pub(super) fn collect(large: &mut Spans) -> bool {
    let held = SPARES.iter().filter(|slot| slot.0.load(SeqCst) != 0);
    let spans = held.map(|slot| slot.0.swap(0, SeqCst)).filter(|&span| span != 0).map(unpack);
    spans.map(|(address, len)| large.give(address, len)).count() > 0
}
