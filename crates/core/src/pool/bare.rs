//! The pool without accounts, for comparing it with other allocators.

use super::{MAX_SMALL, Slab, cache, chunks, heap, slabs};

/// Returns a block of at least `bytes` bytes.
#[inline]
pub fn allocate(bytes: usize) -> Option<usize> {
    if bytes <= MAX_SMALL { cache::take(slabs::class_of(bytes)) } else { heap::take_large(bytes) }
}

/// Frees a block.
///
/// # Safety
/// `block` must come from `allocate(bytes)`, and be freed once.
#[inline]
pub unsafe fn free(block: usize, bytes: usize) {
    if chunks::is_small(block) {
        // SAFETY: passed on from the caller.
        unsafe { cache::give(Slab::of(block).class(), block) }
    } else {
        heap::give_large(block, bytes);
    }
}
