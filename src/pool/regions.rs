//! The pool's address space, and which part of it an address is in.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::spans::{PAGE, Spans};
use crate::budget::Charge;
use crate::os::memory;

const SMALLEST_REGION: usize = 256 << 20;
/// Spans count pages in 32 bits.
const LARGEST_REGION: usize = 4 << 40;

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
pub(super) fn large_tag(block: usize) -> *mut Charge {
    let region = REGION.load(Acquire);
    let large_base = BASE.load(Relaxed) + region;
    ((large_base + region) as *mut Charge).wrapping_add((block - large_base) / PAGE)
}

/// Returns the small region and the large one. Call it once.
pub(super) fn reserve() -> Option<[Spans; 2]> {
    // Under `RLIMIT_AS` a reservation would use up what the rest of the program needs.
    if memory::address_space_is_limited() {
        return None;
    }
    let mut region = (2 * memory::physical_memory()).next_power_of_two().min(LARGEST_REGION);
    while region >= SMALLEST_REGION {
        let tags = region / PAGE * size_of::<Charge>();
        // SAFETY: the tags are the end of the new reservation.
        let has_tags = |base: &usize| unsafe { memory::commit(base + 2 * region, tags) };
        if let Some(base) = memory::reserve(2 * region + tags).filter(has_tags) {
            memory::advise_huge_pages(base + 2 * region, tags, false);
            // Small blocks get small pages, so that one survivor does not hold a huge one.
            memory::advise_huge_pages(base, region, false);
            memory::advise_huge_pages(base + region, region, true);
            BASE.store(base, Relaxed);
            REGION.store(region, Release);
            // SAFETY: the two halves of a new reservation.
            return Some(unsafe { [Spans::new(base, region), Spans::new(base + region, region)] });
        }
        region /= 2;
    }
    None
}
