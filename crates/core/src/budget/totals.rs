//! Sums that outlast accounts: the whole process's on each device, and each `with` line's.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicIsize, AtomicUsize};

use super::device::Device;

/// Everything that is charged. Only Python reports it, so Rust programs are spared the one counter
/// that all threads share.
pub struct Total {
    live: AtomicUsize,
    peak: AtomicUsize,
    pub(super) kept: AtomicUsize,
}

static TOTALS: [Total; Device::COUNT] = [const { Total::new() }; Device::COUNT];

impl Total {
    const fn new() -> Self {
        Self { live: AtomicUsize::new(0), peak: AtomicUsize::new(0), kept: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn on(device: Device) -> &'static Self {
        &TOTALS[usize::from(device.0)]
    }

    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// The part of the live bytes that was passed to `keep`.
    pub fn kept(&self) -> usize {
        self.kept.load(Relaxed)
    }

    #[inline]
    pub(super) fn add(&self, bytes: usize) {
        if !cfg!(feature = "totals") {
            return;
        }
        let live = self.live.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        if live > self.peak() {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    #[inline]
    pub(super) fn subtract(&self, bytes: usize) {
        if cfg!(feature = "totals") {
            self.live.fetch_sub(bytes, Relaxed);
        }
    }
}

/// Memory still alive from earlier passes of one `with` line, not counting the arenas inside them.
#[derive(Default)]
pub struct Leftover {
    pub blocks: AtomicIsize,
    pub bytes: AtomicIsize,
}

/// Which run of a `with` line an account is for.
#[derive(Clone, Copy)]
pub struct Pass {
    pub leftover: &'static Leftover,
    pub number: u64,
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
