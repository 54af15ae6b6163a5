//! What a scope counts, and which one pays.

use std::cell::Cell;
use std::ptr;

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
    /// Bytes on one device that were allocated in the scope and are still in use.
    pub live_bytes: usize,
    /// The most that `live_bytes` has been.
    pub peak_bytes: usize,
}

pub struct Ledger {
    pub budget: Budget,
    pub born: Cell<u64>,
    pub released: Cell<u64>,
    pub kept: Cell<u64>,
    pub escaped: Cell<u64>,
}

impl Ledger {
    pub fn new(budget: Budget) -> Self {
        let zero = || Cell::new(0);
        Self { budget, born: zero(), released: zero(), kept: zero(), escaped: zero() }
    }

    pub fn stats(&self) -> Stats {
        self.stats_on(Device::CPU)
    }

    pub fn stats_on(&self, device: Device) -> Stats {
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
pub fn bump(count: &Cell<u64>) {
    count.set(count.get() + 1);
}

thread_local! {
    /// The budget that pays for this thread's allocations.
    static CURRENT: Cell<*const Budget> = const { Cell::new(ptr::null()) };
}

/// Runs `work` with `budget` as the current one, and puts the old one back even after a panic.
pub fn paying_with<R>(budget: &Budget, work: impl FnOnce() -> R) -> R {
    struct Restore(*const Budget);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }
    let _restore = Restore(CURRENT.replace(budget));
    work()
}

#[inline]
pub fn with_current<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R {
    // SAFETY: the pointer is set only while `paying_with`, further up this stack, borrows it.
    work(unsafe { CURRENT.get().as_ref() })
}
