//! The pool's address space: reserved in chunks as it is needed, and told from all else by a table.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::ranges::Range;
use crate::os::memory;

pub(super) const CHUNK: usize = 64 << 20;
/// The kernel maps nothing higher unless it is asked to.
pub(super) const ADDRESS_SPACE: usize = 1 << 48;

/// What a chunk is cut into. Each kind has chunks of its own, so that a small survivor does not
/// split the room for a large block.
#[derive(Clone, Copy, PartialEq, Debug)]
#[repr(u8)]
pub(super) enum Kind {
    Slabs = 1,
    Medium,
    Large,
}

const FOREIGN: u8 = 0;

/// Each chunk's kind. Only the page or two of it that are written take memory. An entry is set
/// before any block in its chunk is handed out, which orders it for whoever frees one.
static KINDS: [AtomicU8; ADDRESS_SPACE / CHUNK] =
    [const { AtomicU8::new(FOREIGN) }; ADDRESS_SPACE / CHUNK];

#[inline]
fn entry(address: usize) -> u8 {
    KINDS.get(address / CHUNK).map_or(FOREIGN, |kind| kind.load(Relaxed))
}

/// Whether the address is that of one of the pool's smallest blocks. It takes no lock.
#[inline]
pub(crate) fn is_small(address: usize) -> bool {
    entry(address) == Kind::Slabs as u8
}

#[inline]
pub(super) fn contains(address: usize) -> bool {
    entry(address) != FOREIGN
}

/// Reserves whole chunks that hold `len` bytes.
pub(super) fn reserve(kind: Kind, len: usize) -> Option<Range> {
    let range = memory::reserve(len.checked_next_multiple_of(CHUNK)?, CHUNK)?;
    mark(&range, kind as u8);
    Some(range)
}

/// # Safety
/// The range must be whole chunks from [`reserve`], which are not used again unless this fails.
pub(super) unsafe fn release(kind: Kind, range: Range) -> bool {
    // The table comes first, since another allocator may map these addresses at once.
    mark(&range, FOREIGN);
    // SAFETY: passed on from the caller.
    let is_released = unsafe { memory::release(range.clone()) };
    if !is_released {
        mark(&range, kind as u8);
    }
    is_released
}

fn mark(range: &Range, kind: u8) {
    KINDS[range.start / CHUNK..range.end / CHUNK].iter().for_each(|it| it.store(kind, Relaxed));
}
