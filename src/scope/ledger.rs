//! What a scope counts.

use std::cell::Cell;

use crate::budget::{Budget, Device};

/// A scope's figures at one moment. The counts are its own; the bytes include its children's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Handles made in the scope.
    pub born: u64,
    /// Handles released while the scope owned them.
    pub released: u64,
    /// Handles taken out of every scope.
    pub kept: u64,
    /// Handles passed to the parent.
    pub escaped: u64,
    /// Bytes on one device that were allocated in the scope and are still in use, apart from kept ones.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
}

pub(crate) struct Ledger {
    pub(crate) budget: Budget,
    pub(crate) born: Cell<u64>,
    pub(crate) released: Cell<u64>,
    pub(crate) kept: Cell<u64>,
    pub(crate) escaped: Cell<u64>,
}

impl Ledger {
    pub(crate) fn new(budget: Budget) -> Self {
        let zero = || Cell::new(0);
        Self { budget, born: zero(), released: zero(), kept: zero(), escaped: zero() }
    }

    pub(crate) fn stats(&self) -> Stats {
        self.stats_on(Device::CPU)
    }

    pub(crate) fn stats_on(&self, device: Device) -> Stats {
        let account = self.budget.account();
        Stats {
            born: self.born.get(),
            released: self.released.get(),
            kept: self.kept.get(),
            escaped: self.escaped.get(),
            live_bytes: account.live_on(device),
            peak_bytes: account.peak_on(device),
        }
    }
}

#[inline]
pub(crate) fn bump(count: &Cell<u64>) {
    count.set(count.get() + 1);
}
