//! Small blocks: size classes, carved from slabs that begin with a header and one tag per block.
//!
//! A tag is the block's `Charge` while it is in use, and the index of the next free block otherwise.

use std::collections::BTreeSet;

use super::spans::Spans;
use crate::budget::Charge;
use crate::os::valgrind;

/// What libtorch's kernels assume.
pub(super) const ALIGNMENT: usize = 64;
pub(super) const MAX_SMALL: usize = 16 << 10;
pub(super) const CLASSES: usize = 32;
const SLAB: usize = 128 << 10;
const NO_BLOCK: usize = usize::MAX;

/// Steps of 64 bytes up to 1 KiB, then four steps to each doubling.
pub(super) const fn class_size(class: usize) -> usize {
    if class < 16 {
        (class + 1) * ALIGNMENT
    } else {
        (5 + (class - 16) % 4) << (8 + (class - 16) / 4)
    }
}

#[inline]
pub(super) fn class_of(bytes: usize) -> usize {
    static TABLE: [u8; MAX_SMALL / ALIGNMENT + 1] = {
        let mut table = [0; MAX_SMALL / ALIGNMENT + 1];
        let (mut units, mut class) = (0, 0);
        while units < table.len() {
            if class_size(class) < units * ALIGNMENT {
                class += 1;
            }
            table[units] = class as u8;
            units += 1;
        }
        table
    };
    TABLE[bytes.div_ceil(ALIGNMENT)] as usize % CLASSES
}

/// Fixed while the slab has a block in use, so it is read without the lock.
#[repr(C)]
struct Shape {
    class: usize,
    first_block: usize,
    /// `2^32 / block size`, rounded up: a multiplication stands in for a division.
    reciprocal: usize,
}

/// Guarded by the heap's lock.
#[repr(C)]
struct Usage {
    capacity: usize,
    carved: usize,
    used: usize,
    /// Free blocks are chained through their tags, so a stray write to one corrupts nothing here.
    free: usize,
}

const TAGS: usize = (size_of::<Shape>() + size_of::<Usage>()).next_multiple_of(ALIGNMENT);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slab(usize);

impl Slab {
    /// # Safety
    /// `block` must come from [`Slabs::take`], and must not be given back while the result is used.
    #[inline]
    pub(super) unsafe fn of(block: usize) -> Self {
        Self(block & !(SLAB - 1))
    }

    #[inline]
    pub(super) fn class(self) -> usize {
        self.shape().class % CLASSES
    }

    #[inline]
    pub(super) fn tag(self, block: usize) -> *mut Charge {
        self.tag_at(self.index(block))
    }

    #[inline]
    fn index(self, block: usize) -> usize {
        ((block - self.shape().first_block) * self.shape().reciprocal) >> 32
    }

    #[inline]
    fn tag_at(self, index: usize) -> *mut Charge {
        (self.0 + TAGS + index * size_of::<Charge>()) as *mut Charge
    }

    #[inline]
    fn shape(&self) -> &Shape {
        // SAFETY: a `Slab` names a live slab, which begins with its shape.
        unsafe { &*(self.0 as *const Shape) }
    }

    fn usage(self) -> *mut Usage {
        (self.0 + size_of::<Shape>()) as *mut Usage
    }
}

pub(super) struct Slabs {
    pub(super) spans: Spans,
    /// Slabs with room. Filling the lowest first lets the others empty.
    partial: [BTreeSet<Slab>; CLASSES],
}

impl Slabs {
    /// All spans are one size, so slabs are aligned to it if the reservation is.
    pub(super) const fn new(spans: Spans) -> Self {
        Self { spans, partial: [const { BTreeSet::new() }; CLASSES] }
    }

    pub(super) fn take(&mut self, class: usize) -> Option<usize> {
        let slab = match self.partial[class].first() {
            Some(&slab) => slab,
            None => self.add_slab(class)?,
        };
        // SAFETY: `&mut self` guards the usage of every slab and the tags of free blocks.
        let usage = unsafe { &mut *slab.usage() };
        let mut index = usage.free;
        if index == NO_BLOCK {
            index = usage.carved;
            usage.carved += 1;
        } else {
            // SAFETY: as above.
            usage.free = unsafe { slab.tag_at(index).cast::<usize>().read() };
        }
        usage.used += 1;
        debug_assert!(usage.used <= usage.carved && usage.carved <= usage.capacity);
        if usage.used == usage.capacity {
            self.partial[class].remove(&slab);
        }
        Some(slab.shape().first_block + index * class_size(class))
    }

    /// # Safety
    /// `block` must come from [`Self::take`], and be given back once.
    pub(super) unsafe fn give(&mut self, block: usize) {
        // SAFETY: the block keeps its slab alive, and `&mut self` guards the usage.
        let (slab, usage) = unsafe { (Slab::of(block), &mut *Slab::of(block).usage()) };
        let partial = &mut self.partial[slab.class()];
        if usage.used == usage.capacity {
            partial.insert(slab);
        }
        // SAFETY: the caller has given up the block, and with it the tag.
        unsafe { slab.tag(block).cast::<usize>().write(usage.free) };
        usage.free = slab.index(block);
        usage.used -= 1;
        if usage.used == 0 {
            partial.remove(&slab);
            valgrind::forbid(slab.0, SLAB);
            self.spans.give(slab.0, SLAB);
        }
    }

    #[cold]
    fn add_slab(&mut self, class: usize) -> Option<Slab> {
        let slab = Slab(self.spans.take(SLAB)?);
        debug_assert!(slab.0.is_multiple_of(SLAB));
        let size = class_size(class);
        let capacity = (SLAB - TAGS) / (size + size_of::<Charge>());
        let first_block = slab.0 + SLAB - capacity * size;
        let reciprocal = (1usize << 32).div_ceil(size);
        valgrind::permit(slab.0, first_block - slab.0);
        // SAFETY: the span is committed and ours alone.
        unsafe {
            (slab.0 as *mut Shape).write(Shape { class, first_block, reciprocal });
            slab.usage().write(Usage { capacity, carved: 0, used: 0, free: NO_BLOCK });
        }
        self.partial[class].insert(slab);
        Some(slab)
    }
}
