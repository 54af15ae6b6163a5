//! The span that each thread freed last, within reach of that thread without the lock.
//!
//! Unlike a cache of small blocks, a slot can be emptied by any thread, so it holds nothing back.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::chunks::ADDRESS_SPACE;
use super::ranges::Range;
use super::slabs::ALIGNMENT;
use crate::thresholds::SMALLEST_SPARSE_SPAN;

/// Threads beyond this many share slots, which costs them only speed.
const SLOTS: usize = 16;
/// A slot has this many bits for a span's length, and the rest for its start.
const LEN_BITS: u32 = u64::BITS - (ADDRESS_SPACE / ALIGNMENT).ilog2();
const _: () = assert!(SMALLEST_SPARSE_SPAN / ALIGNMENT < 1 << LEN_BITS);

/// A packed span, or zero. Each has a cache line to itself.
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

fn pack(span: Range) -> u64 {
    ((span.start / ALIGNMENT) << LEN_BITS | (span.len() / ALIGNMENT)) as u64
}

fn unpack(packed: u64) -> Range {
    let start = (packed >> LEN_BITS) as usize * ALIGNMENT;
    start..start + (packed % (1 << LEN_BITS)) as usize * ALIGNMENT
}

/// The start of this thread's spare span, if it has just this length.
#[inline]
pub(super) fn take(len: usize) -> Option<usize> {
    let slot = own_slot();
    let packed = slot.load(Relaxed);
    let span = unpack(packed);
    let is_ours = span.len() == len && slot.compare_exchange(packed, 0, SeqCst, Relaxed).is_ok();
    is_ours.then_some(span.start)
}

/// Returns the span that was there before, or this one if the store must see it at once.
#[inline]
pub(super) fn replace(span: Range) -> Option<Range> {
    if span.len() >= SMALLEST_SPARSE_SPAN {
        return Some(span);
    }
    Some(own_slot().swap(pack(span), SeqCst)).filter(|&displaced| displaced != 0).map(unpack)
}

/// Empties every slot, and says whether any held a span.
pub(super) fn collect(give: impl FnMut(Range)) -> bool {
    let held = SPARES.iter().filter(|slot| slot.0.load(SeqCst) != 0);
    let spans = held.map(|slot| slot.0.swap(0, SeqCst)).filter(|&span| span != 0).map(unpack);
    spans.map(give).count() > 0
}
