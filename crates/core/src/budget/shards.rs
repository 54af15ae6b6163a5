//! The process's forests of accounts, each under its own lock.
//!
//! An outermost account goes into its thread's forest, and any other into its parent's, so threads
//! seldom meet. The lock of the shared budgets may be taken inside a forest's.
//! Nothing else that runs under these locks takes a lock, apart from `malloc`'s.
//! The forests are a fixed set so that `fork` can wait for all of them.

use std::array;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::device::Device;
use super::forest::Forest;
use super::lock::{Guard, SpinLock};
use super::refusal::AccountId;
use super::tree::{Index, ROOT};
use super::{by_address, shared};

/// Threads beyond this many share forests, which costs them only speed.
const SHARDS: usize = 64;
/// This forest stays empty. Its ids are those of shared budgets.
const SHARED: usize = SHARDS - 1;
const DEVICES: usize = Device::COUNT.next_power_of_two();

static FORESTS: [SpinLock<Forest>; SHARDS] = [const { SpinLock::new(Forest::new()) }; SHARDS];

/// An id packs an index in a tree, that tree's device, and its forest's number.
impl AccountId {
    /// For bytes that no arena or scope pays for.
    pub(super) const NOBODY: Self = Self(SHARED);

    pub(super) fn for_shared_budget() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(ROOT + 1);
        Self::NOBODY.in_same_forest(MADE.fetch_add(1, Relaxed), Device::CPU)
    }

    pub(super) fn is_shared_budget(self) -> bool {
        self.0 % SHARDS == SHARED
    }

    /// The root of this thread's forest.
    #[inline]
    pub(super) fn thread_root() -> Self {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARED;
        }
        Self(SHARD.with(|&shard| shard)).in_same_forest(ROOT, Device::CPU)
    }

    #[inline]
    pub(super) fn in_same_forest(self, index: Index, device: Device) -> Self {
        Self((index * DEVICES + usize::from(device.0)) * SHARDS + self.0 % SHARDS)
    }

    #[inline]
    pub(super) fn index(self) -> Index {
        self.0 / SHARDS / DEVICES
    }

    #[inline]
    pub(super) fn device(self) -> Device {
        Device((self.0 / SHARDS % DEVICES) as u8)
    }

    #[inline]
    pub(super) fn lock_forest(self) -> Guard<'static, Forest> {
        FORESTS[self.0 % SHARDS].lock()
    }
}

/// While it lives, no account is in the middle of a change, and none can start one.
pub struct AccountsLocked {
    _table: Guard<'static, by_address::Table>,
    _guards: [Guard<'static, Forest>; SHARDS],
    _shared: Guard<'static, Vec<shared::Path>>,
}

pub fn lock_accounts() -> AccountsLocked {
    AccountsLocked {
        _table: by_address::TABLE.lock(),
        _guards: array::from_fn(|shard| FORESTS[shard].lock()),
        _shared: shared::PATHS.lock(),
    }
}
