//! The process's trees of accounts, each under its own lock.
//!
//! An outermost account goes into its thread's tree, and any other into its parent's, so threads
//! seldom meet. The trees are a fixed set so that `fork` can wait for all of them.
//! Nothing that runs under one of these locks takes another lock, apart from `malloc`'s.

use std::array;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::lock::{Guard, SpinLock};
use super::refusal::AccountId;
use super::tree::{Index, ROOT, Tree};

/// Threads beyond this many share trees, which costs them only speed.
const SHARDS: usize = 64;

static TREES: [SpinLock<Tree>; SHARDS] = [const { SpinLock::new(Tree::new()) }; SHARDS];

/// An id packs a tree's number with an index in it.
impl AccountId {
    /// The root of this thread's tree.
    #[inline]
    pub(super) fn thread_root() -> Self {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static SHARD: usize = THREADS.fetch_add(1, Relaxed) % SHARDS;
        }
        Self(SHARD.with(|&shard| shard)).in_same_tree(ROOT)
    }

    #[inline]
    pub(super) fn in_same_tree(self, index: Index) -> Self {
        Self(index * SHARDS + self.0 % SHARDS)
    }

    #[inline]
    pub(super) fn index(self) -> Index {
        self.0 / SHARDS
    }

    #[inline]
    pub(super) fn lock_tree(self) -> Guard<'static, Tree> {
        TREES[self.0 % SHARDS].lock()
    }
}

/// While it lives, no account is in the middle of a change, and none can start one.
pub(crate) struct AccountsLocked {
    _guards: [Guard<'static, Tree>; SHARDS],
}

pub(crate) fn lock_accounts() -> AccountsLocked {
    AccountsLocked { _guards: array::from_fn(|shard| TREES[shard].lock()) }
}
