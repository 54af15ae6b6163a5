//! Where a block that is too large for a slab, and its tag, lie in their span.

use super::chunks::{ADDRESS_SPACE, Kind};
use super::ranges::Range;
use super::slabs::ALIGNMENT;
use crate::budget::Charge;
use crate::os::memory::PAGE;

/// The tag is this far before its block, with a gap in which a short underrun does no damage.
const HEADER: usize = size_of::<Charge>().next_multiple_of(ALIGNMENT) + ALIGNMENT;
/// From here on a block starts on a page, so that its pages can go back whole. That wastes at most
/// a 32nd of it.
const MIN_LARGE: usize = 256 << 10;

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Of the whole span.
    pub(super) len: usize,
    offset: usize,
}

impl Layout {
    #[inline]
    pub(super) fn of(bytes: usize) -> Option<Self> {
        if bytes < MIN_LARGE {
            Some(Self { len: HEADER + bytes.next_multiple_of(ALIGNMENT), offset: HEADER })
        } else if bytes < ADDRESS_SPACE {
            Some(Self { len: PAGE + bytes.next_multiple_of(PAGE), offset: PAGE })
        } else {
            None
        }
    }

    #[inline]
    pub(super) fn block_in(self, span_start: usize) -> usize {
        span_start + self.offset
    }

    #[inline]
    pub(super) fn span_of(self, block: usize) -> Range {
        block - self.offset..block - self.offset + self.len
    }
}

#[inline]
pub(super) fn kind_of(span_len: usize) -> Kind {
    if span_len < PAGE + MIN_LARGE { Kind::Medium } else { Kind::Large }
}

#[inline]
pub(super) fn tag(block: usize) -> *mut Charge {
    (block - HEADER) as *mut Charge
}
