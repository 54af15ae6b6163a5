//! The CPU allocator: size classes for small blocks, spans for large ones, and trimming.
//!
//! It may use `budget` and `os`, and knows neither libtorch nor Python.
//! Blocks are freed singly, from any thread, and may outlive the scope that paid for them.

pub mod bare;
mod cache;
mod chunks;
mod fork;
mod frames;
mod heap;
mod large;
mod ranges;
mod slabs;
mod spans;
mod spare;
mod sparse;
mod store;
#[cfg(test)]
mod tests;

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

pub(crate) use chunks::is_small;
pub use fork::ForkSafeOnce;
use slabs::{ALIGNMENT, MAX_SMALL, Slab};

use crate::budget::{Charge, Payer, Refusal};
use crate::os::valgrind;

/// All ones is a NaN in every floating-point type that has one, and -1 as an integer.
const POISON: u8 = 0xff;

/// glibc maps new pages for each block of this size or more.
const ALWAYS_MAPPED: usize = 32 << 20;

const POISONING: u8 = 1;
const UNDER_VALGRIND: u8 = 2;
static CHECKS: AtomicU8 = AtomicU8::new(0);

/// Bytes in blocks that the system allocator served, because the store could not.
static SYSTEM_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Turns on the debugging aids. Call it before the first allocation.
pub fn configure(poison: bool) {
    let valgrind = if valgrind::is_running() { UNDER_VALGRIND } else { 0 };
    CHECKS.store(valgrind | if poison { POISONING } else { 0 }, Relaxed);
}

/// Returns the address of `bytes` bytes, which must be more than none, charged to `payer`.
#[inline]
pub fn allocate(payer: Payer<'_>, bytes: usize) -> Result<usize, Refusal> {
    let checks = CHECKS.load(Relaxed);
    let padded = padded(bytes, checks);
    let small = if padded <= MAX_SMALL { cache::take(slabs::class_of(padded)) } else { None };
    let block = match small {
        Some(block) => {
            // SAFETY: the block, and so its tag, is ours alone.
            unsafe {
                let charge = Charge::new(payer, bytes)
                    .inspect_err(|_| cache::give(Slab::of(block).class(), block))?;
                Slab::of(block).tag(block).write(charge);
            }
            block
        }
        None => allocate_large(payer, bytes, padded)?,
    };
    debug_assert!(block.is_multiple_of(ALIGNMENT));
    if checks != 0 {
        // SAFETY: the block is ours alone, and at least this long.
        unsafe { check_fresh(block, bytes, checks) };
    }
    Ok(block)
}

/// Frees a block and returns true, or returns false if the pool did not make it.
///
/// # Safety
/// A block of the pool's must be freed once, and not used afterwards.
#[inline]
pub unsafe fn free(block: usize) -> bool {
    let checks = CHECKS.load(Relaxed);
    if chunks::is_small(block) {
        // SAFETY: the caller gives up the block and its tag.
        unsafe {
            let slab = Slab::of(block);
            let bytes = slab.tag(block).read().refund();
            if checks != 0 {
                check_freed(block, bytes, checks);
            }
            cache::give(slab.class(), block);
        }
        return true;
    }
    if chunks::contains(block) {
        // SAFETY: the caller gives up the block and its tag.
        unsafe {
            let bytes = large::tag(block).read().refund();
            valgrind::forbid(large::tag(block) as usize, size_of::<Charge>());
            check_freed(block, bytes, checks);
            heap::give_large(block, padded(bytes, checks));
        }
        return true;
    }
    // SAFETY: passed on from the caller.
    SYSTEM_BYTES.load(Relaxed) != 0 && unsafe { free_to_system(block, checks) }
}

/// Runs `work` on the charge for a block, if the pool made it.
///
/// # Safety
/// `block` must be a live allocation throughout the call.
pub unsafe fn with_charge<R>(block: usize, work: impl FnOnce(&Charge) -> R) -> Option<R> {
    if chunks::is_small(block) {
        // SAFETY: a live block's tag is only ever shared.
        return Some(work(unsafe { &*Slab::of(block).tag(block) }));
    }
    if chunks::contains(block) {
        // SAFETY: as above.
        return Some(work(unsafe { &*large::tag(block) }));
    }
    heap::lock().system_tags.get(&block).map(work)
}

/// Fills memory that is new or freed with NaNs, if that check is on.
///
/// # Safety
/// The caller must own the bytes.
pub unsafe fn poison(block: usize, bytes: usize) {
    if CHECKS.load(Relaxed) & POISONING != 0 {
        // SAFETY: promised by the caller.
        unsafe { (block as *mut u8).write_bytes(POISON, bytes) };
    }
}

/// Hears that another allocator is about to serve `bytes`. If they will be new pages, as many idle
/// ones go back first, since without the pool they would have been reused.
#[inline]
pub fn make_way(bytes: usize) {
    if bytes >= ALWAYS_MAPPED {
        heap::lock().with_spares().shrink_by(bytes);
    }
}

/// Gives idle memory back to the operating system now, glibc's included.
pub fn trim() {
    cache::flush();
    heap::lock().with_spares().sweep(true);
    crate::os::trim_malloc();
}

/// The bytes that the pool holds, in use or idle. No more of it than this is resident.
pub fn reserved_bytes() -> usize {
    heap::lock().store.held_bytes() + SYSTEM_BYTES.load(Relaxed)
}

/// Under Valgrind a gap follows each block, so that an overrun does not land in the next one.
#[inline]
fn padded(bytes: usize, checks: u8) -> usize {
    if checks & UNDER_VALGRIND == 0 { bytes } else { bytes.saturating_add(ALIGNMENT) }
}

/// The charge comes last, so that a request which the system refuses leaves no peak.
#[inline]
fn allocate_large(payer: Payer<'_>, bytes: usize, padded: usize) -> Result<usize, Refusal> {
    // Or a request far over the limit would grow the pool before it was refused.
    payer.admit(bytes)?;
    let Some(block) = heap::take_large(padded) else { return allocate_from_system(payer, bytes) };
    let charge = Charge::new(payer, bytes).inspect_err(|_| heap::give_large(block, padded))?;
    valgrind::permit(large::tag(block) as usize, size_of::<Charge>());
    // SAFETY: the block, and so its tag, is ours alone.
    unsafe { large::tag(block).write(charge) };
    // Only near a limit: or a brief arena with a small one would purge what the others reuse.
    if let Some(room) = payer.tight_room() {
        heap::lock().with_spares().shrink_to_headroom(room);
    }
    Ok(block)
}

#[cold]
fn allocate_from_system(payer: Payer<'_>, bytes: usize) -> Result<usize, Refusal> {
    let exhausted = Refusal::Exhausted { requested: bytes };
    let layout = Layout::from_size_align(bytes, ALIGNMENT).map_err(|_| exhausted)?;
    // SAFETY: `allocate` is never asked for zero bytes.
    let block = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(exhausted)?.as_ptr();
    let charge = Charge::new(payer, bytes).inspect_err(|_| {
        // SAFETY: allocated just now, with this layout.
        unsafe { alloc::dealloc(block, layout) }
    })?;
    SYSTEM_BYTES.fetch_add(bytes, Relaxed);
    heap::lock().system_tags.insert(block as usize, charge);
    Ok(block as usize)
}

#[cold]
unsafe fn free_to_system(block: usize, checks: u8) -> bool {
    let Some(tag) = heap::lock().system_tags.remove(&block) else { return false };
    let bytes = tag.refund();
    SYSTEM_BYTES.fetch_sub(bytes, Relaxed);
    // SAFETY: the caller gives up the block, which `allocate_from_system` made with this layout.
    unsafe {
        check_freed(block, bytes, checks);
        alloc::dealloc(block as _, Layout::from_size_align_unchecked(bytes, ALIGNMENT));
    }
    true
}

#[cold]
unsafe fn check_fresh(block: usize, bytes: usize, checks: u8) {
    if checks & UNDER_VALGRIND != 0 && chunks::contains(block) {
        valgrind::allocated(block, bytes);
    }
    // SAFETY: the caller owns the block.
    unsafe { poison(block, bytes) };
}

unsafe fn check_freed(block: usize, bytes: usize, checks: u8) {
    // SAFETY: the caller owns the block.
    unsafe { poison(block, bytes) };
    if checks & UNDER_VALGRIND != 0 && chunks::contains(block) {
        valgrind::freed(block);
    }
}
