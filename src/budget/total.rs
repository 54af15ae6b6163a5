//! The bytes of the whole process, on each device.
//!
//! Only Python reports them, so Rust programs are spared the one counter that all threads share.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::device::Device;

/// Everything that was charged, including what has since left its account.
pub(crate) struct Total {
    live: AtomicUsize,
    peak: AtomicUsize,
}

static TOTALS: [Total; Device::COUNT] =
    [const { Total { live: AtomicUsize::new(0), peak: AtomicUsize::new(0) } }; Device::COUNT];

impl Total {
    #[inline(always)]
    pub(crate) fn on(device: Device) -> &'static Self {
        &TOTALS[usize::from(device.0)]
    }

    pub(crate) fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    #[inline]
    pub(super) fn add(&self, bytes: usize) {
        let live = self.live.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        if live > self.peak() {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    #[inline]
    pub(super) fn subtract(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }
}
