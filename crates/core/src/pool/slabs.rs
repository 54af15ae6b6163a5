//! Small blocks: size classes, carved from slabs that begin with a header and one tag per block.
//!
//! A tag is the block's `Charge` while it is in use, and the index of the next free block
//! otherwise. So a free block holds nothing, and a page with only free blocks on it can be purged.

use std::collections::BTreeSet;

use super::ranges::Range;
use crate::budget::Charge;
use crate::os::memory::{self, PAGE};
use crate::os::valgrind;

/// What libtorch's kernels assume.
pub(super) const ALIGNMENT: usize = 64;
pub(super) const MAX_SMALL: usize = 16 << 10;
pub(super) const CLASSES: usize = 80;
pub(super) const SLAB: usize = 128 << 10;
const PAGES: usize = SLAB / PAGE;
const NO_BLOCK: usize = usize::MAX;

/// Steps of 64 bytes up to 1 KiB, then sixteen steps to each doubling.
pub(super) const fn class_size(class: usize) -> usize {
    if class < 16 { (class + 1) * ALIGNMENT } else { (17 + class % 16) << (5 + class / 16) }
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
    (TABLE[bytes.div_ceil(ALIGNMENT)] as usize).min(CLASSES - 1)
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
#[derive(Default)]
#[repr(C)]
struct Usage {
    capacity: usize,
    carved: usize,
    used: usize,
    /// Free blocks are chained through their tags, so a stray write to one corrupts nothing here.
    free: usize,
    /// How many blocks in use are on each page. The header counts as one.
    users: [u8; PAGES],
    /// Pages that have no user and may be resident.
    idle: PageSet,
    /// Those of them that have been idle since the last sweep.
    stale: PageSet,
    purged: PageSet,
}

/// A bit for each page of a slab.
type PageSet = u32;
const _: () = assert!(PAGES == PageSet::BITS as usize);

fn bytes_in(pages: PageSet) -> usize {
    pages.count_ones() as usize * PAGE
}

/// The pages of its slab that a block is on.
fn pages_of(block: usize, len: usize) -> Range {
    block % SLAB / PAGE..(block % SLAB + len).div_ceil(PAGE)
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
        self.shape().class.min(CLASSES - 1)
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
    /// Slabs with room. Filling the lowest first lets the others empty.
    partial: [BTreeSet<Slab>; CLASSES],
    /// Slabs that have, or lately had, an idle page.
    with_idle_pages: BTreeSet<Slab>,
    idle_bytes: usize,
    purged_bytes: usize,
}

impl Slabs {
    pub(super) const fn new() -> Self {
        let partial = [const { BTreeSet::new() }; CLASSES];
        Self { partial, with_idle_pages: BTreeSet::new(), idle_bytes: 0, purged_bytes: 0 }
    }

    pub(super) fn idle_bytes(&self) -> usize {
        self.idle_bytes
    }

    pub(super) fn purged_bytes(&self) -> usize {
        self.purged_bytes
    }

    /// `None` if the class needs another slab.
    pub(super) fn take(&mut self, class: usize) -> Option<usize> {
        let slab = *self.partial[class].first()?;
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
        let block = slab.shape().first_block + index * class_size(class);
        for page in pages_of(block, class_size(class)) {
            usage.users[page] += 1;
            if usage.users[page] == 1 {
                let is_idle = usage.idle & 1 << page != 0;
                *if is_idle { &mut self.idle_bytes } else { &mut self.purged_bytes } -= PAGE;
                for set in [&mut usage.idle, &mut usage.stale, &mut usage.purged] {
                    *set &= !(1 << page);
                }
            }
        }
        Some(block)
    }

    /// After a slab's last block, returns its span and whether some of that has been purged.
    ///
    /// # Safety
    /// `block` must come from [`Self::take`], and be given back once.
    pub(super) unsafe fn give(&mut self, block: usize) -> Option<(Range, bool)> {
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
        for page in pages_of(block, class_size(slab.class())) {
            usage.users[page] -= 1;
            if usage.users[page] == 0 {
                if usage.idle == 0 {
                    self.with_idle_pages.insert(slab);
                }
                usage.idle |= 1 << page;
                self.idle_bytes += PAGE;
            }
        }
        if usage.used > 0 {
            return None;
        }
        partial.remove(&slab);
        self.with_idle_pages.remove(&slab);
        self.idle_bytes -= bytes_in(usage.idle);
        self.purged_bytes -= bytes_in(usage.purged);
        let is_partly_purged = usage.purged != 0;
        valgrind::forbid(slab.0, SLAB);
        Some((slab.0..slab.0 + SLAB, is_partly_purged))
    }

    /// # Safety
    /// The `SLAB` bytes at `start` must be committed, aligned to their size, and used by nothing
    /// else.
    #[cold]
    pub(super) unsafe fn add(&mut self, start: usize, class: usize) {
        debug_assert!(start.is_multiple_of(SLAB));
        let (slab, size) = (Slab(start), class_size(class));
        let capacity = (SLAB - TAGS) / (size + size_of::<Charge>());
        let header = (TAGS + capacity * size_of::<Charge>()).next_multiple_of(ALIGNMENT);
        let header_pages = header.div_ceil(PAGE);
        let users = std::array::from_fn(|page| u8::from(page < header_pages));
        let idle = PageSet::MAX << header_pages;
        let (first_block, reciprocal) = (start + header, (1usize << 32).div_ceil(size));
        valgrind::permit(start, header);
        // SAFETY: passed on from the caller.
        unsafe {
            (start as *mut Shape).write(Shape { class, first_block, reciprocal });
            slab.usage().write(Usage { capacity, free: NO_BLOCK, users, idle, ..Usage::default() });
        }
        self.partial[class].insert(slab);
        self.with_idle_pages.insert(slab);
        self.idle_bytes += bytes_in(idle);
    }

    /// Purges the pages that have stayed idle since the last sweep, or `everything` that is idle.
    /// Says whether there is more for a later sweep.
    pub(super) fn sweep(&mut self, everything: bool) -> bool {
        self.with_idle_pages.retain(|slab| {
            // SAFETY: a listed slab is live, and `&mut self` guards its usage.
            let usage = unsafe { &mut *slab.usage() };
            let mut doomed = if everything { usage.idle } else { usage.stale };
            while doomed != 0 {
                let first = doomed.trailing_zeros();
                let run =
                    (PageSet::MAX >> (PageSet::BITS - (doomed >> first).trailing_ones())) << first;
                let start = slab.0 + first as usize * PAGE;
                // SAFETY: only free blocks are on these pages.
                if unsafe { memory::purge(start..start + bytes_in(run)) } {
                    (usage.idle, usage.purged) = (usage.idle & !run, usage.purged | run);
                    self.idle_bytes -= bytes_in(run);
                    self.purged_bytes += bytes_in(run);
                }
                doomed &= !run;
            }
            usage.stale = usage.idle;
            usage.idle != 0
        });
        self.idle_bytes > 0
    }
}
