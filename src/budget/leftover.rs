//! What closed accounts still hold, summed for each `with` line.

use std::sync::atomic::AtomicIsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Memory still alive from earlier passes of one `with` line, not counting the arenas inside them.
#[derive(Default)]
pub(crate) struct Leftover {
    pub(crate) blocks: AtomicIsize,
    pub(crate) bytes: AtomicIsize,
}

/// Which run of a `with` line an account is for.
#[derive(Clone, Copy)]
pub(crate) struct Pass {
    pub(crate) leftover: &'static Leftover,
    #[cfg_attr(not(extension), expect(dead_code))]
    pub(crate) number: u64,
}

impl Leftover {
    pub(super) fn add(&self, blocks: usize, bytes: usize) {
        self.blocks.fetch_add(blocks as isize, Relaxed);
        self.bytes.fetch_add(bytes as isize, Relaxed);
    }

    /// The count goes last: once it reads zero, another line may take the leftover over.
    pub(super) fn remove_block(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes as isize, Relaxed);
        self.blocks.fetch_sub(1, Release);
    }
}
