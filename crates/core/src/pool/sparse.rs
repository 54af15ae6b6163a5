//! Notices large blocks of which much is never written, such as a cache that is allocated ahead.
//!
//! Reusing one would make a little more of it resident each time. So it is purged when it is freed,
//! and the next block of its size gets no page that it has not written.

use std::collections::BTreeSet;

use super::ranges::Range;
use crate::os::memory;
use crate::thresholds::SMALLEST_SPARSE_SPAN;

const REMEMBERED: usize = 16;

pub(super) struct Sparse {
    /// The starts of spans in use that were given new pages.
    unproven: BTreeSet<usize>,
    /// The lengths of the last spans that proved sparse.
    lens: Vec<usize>,
}

impl Sparse {
    pub(super) const fn new() -> Self {
        Self { unproven: BTreeSet::new(), lens: Vec::new() }
    }

    #[inline]
    pub(super) fn expects(&self, len: usize) -> bool {
        len >= SMALLEST_SPARSE_SPAN && self.lens.contains(&len)
    }

    /// For a span that has new pages.
    pub(super) fn watch(&mut self, span: &Range) {
        if span.len() >= SMALLEST_SPARSE_SPAN {
            self.unproven.insert(span.start);
        }
    }

    /// Whether a quarter or more of a span that is being freed was never written.
    pub(super) fn judge(&mut self, span: &Range) -> bool {
        if !self.unproven.remove(&span.start) {
            return false;
        }
        let is_sparse = memory::resident_bytes(span.clone()) <= span.len() / 4 * 3;
        self.lens.retain(|&len| len != span.len());
        if is_sparse {
            self.lens.insert(0, span.len());
            self.lens.truncate(REMEMBERED);
        }
        is_sparse
    }
}
