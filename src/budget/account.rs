//! Who pays for a block: byte counts, peaks and limits, nested as scopes are.

use std::iter;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicIsize, AtomicPtr, AtomicUsize};

use super::refusal::{AccountId, OverLimit};

/// Set in an account's own counts when it closes, so that each change falls on one side of that.
const CLOSED: usize = 1 << (usize::BITS - 1);
const UNLIMITED: usize = usize::MAX;

pub(crate) struct Meter {
    live: AtomicUsize,
    peak: AtomicUsize,
}

/// Everything that was charged, including what has since left its account.
/// Only Python reports it, so Rust programs are spared the one counter that all threads share.
#[cfg(extension)]
pub(crate) static TOTAL: Meter = Meter::new();

impl Meter {
    const fn new() -> Self {
        Self { live: AtomicUsize::new(0), peak: AtomicUsize::new(0) }
    }

    pub(crate) fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    #[inline]
    fn add(&self, bytes: usize) {
        let live = self.live.fetch_add(bytes, Relaxed).wrapping_add(bytes);
        if live > self.peak() {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    #[inline]
    fn subtract(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }
}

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

pub(crate) struct Account {
    parent: Option<Arc<Account>>,
    limit: AtomicUsize,
    /// Includes the children.
    pub(crate) meter: Meter,
    own_blocks: AtomicUsize,
    own_bytes: AtomicUsize,
    pass: Option<Pass>,
}

impl Account {
    pub(crate) fn id(&self) -> AccountId {
        AccountId(ptr::from_ref(self) as usize)
    }

    /// This account, then its ancestors.
    #[inline]
    fn lineage(&self) -> impl Iterator<Item = &Account> {
        iter::successors(Some(self), |account| account.parent.as_deref())
    }

    #[cfg(all(test, extension))]
    pub(crate) fn own_bytes(&self) -> usize {
        self.own_bytes.load(Relaxed) & !CLOSED
    }

    #[inline]
    pub(crate) fn admit(&self, requested: usize) -> Result<(), OverLimit> {
        for account in self.lineage() {
            let (limit, live) = (account.limit.load(Relaxed), account.meter.live());
            if live.saturating_add(requested) > limit {
                return Err(OverLimit { requested, limit, live, account: account.id() });
            }
        }
        Ok(())
    }

    fn add_to_leftover(&self, blocks: isize, bytes: isize) {
        if let Some(Pass { leftover, .. }) = self.pass {
            leftover.blocks.fetch_add(blocks, Relaxed);
            leftover.bytes.fetch_add(bytes, Relaxed);
        }
    }
}

/// An open account, held by the scope or arena that opened it.
///
/// Blocks do not count as references while the account is open, which saves each allocation two
/// atomic operations. From its closing on, they hold one reference between them.
pub(crate) struct Budget(Arc<Account>);

impl Budget {
    pub(crate) fn open(parent: Option<&Budget>, limit: Option<usize>, pass: Option<Pass>) -> Self {
        Self(Arc::new(Account {
            parent: parent.map(|parent| parent.0.clone()),
            limit: AtomicUsize::new(limit.unwrap_or(UNLIMITED)),
            meter: Meter::new(),
            own_blocks: AtomicUsize::new(0),
            own_bytes: AtomicUsize::new(0),
            pass,
        }))
    }

    #[inline]
    pub(crate) fn account(&self) -> &Arc<Account> {
        &self.0
    }

    /// Lifts the limit. What is still charged stays so until it is freed. Closing twice is harmless.
    pub(crate) fn close(&self) {
        let account = &self.0;
        if account.own_blocks.load(Relaxed) & CLOSED != 0 {
            return;
        }
        account.limit.store(UNLIMITED, Relaxed);
        let for_blocks = account.clone();
        let bytes = account.own_bytes.fetch_or(CLOSED, Relaxed);
        let blocks = account.own_blocks.fetch_or(CLOSED, AcqRel);
        if blocks & CLOSED == 0 && blocks | bytes != 0 {
            account.add_to_leftover(blocks as isize, (bytes & !CLOSED) as isize);
            if blocks > 0 {
                std::mem::forget(for_blocks);
            }
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.close();
    }
}

/// Bytes that count in the process total, and in an account unless they have left it.
pub(crate) struct Charge {
    bytes: usize,
    /// Atomic, because two threads can each `keep` a handle on the same storage.
    account: AtomicPtr<Account>,
}

impl Charge {
    /// Checks no limit: see [`Account::admit`].
    #[inline]
    pub(crate) fn new(budget: Option<&Budget>, bytes: usize) -> Self {
        #[cfg(extension)]
        TOTAL.add(bytes);
        let Some(Budget(account)) = budget else {
            return Self { bytes, account: AtomicPtr::default() };
        };
        account.lineage().for_each(|account| account.meter.add(bytes));
        let blocks_before = account.own_blocks.fetch_add(1, AcqRel);
        let bytes_before = account.own_bytes.fetch_add(bytes, Relaxed);
        if (blocks_before | bytes_before) & CLOSED != 0 {
            if blocks_before == CLOSED {
                std::mem::forget(account.clone());
            }
            let late = |before: usize, amount| if before & CLOSED != 0 { amount } else { 0 };
            account.add_to_leftover(late(blocks_before, 1), late(bytes_before, bytes as isize));
        }
        Self { bytes, account: AtomicPtr::new(Arc::as_ptr(account).cast_mut()) }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether the bytes count in this account, directly or through one inside it.
    #[cfg(extension)]
    pub(crate) fn is_within(&self, account: AccountId) -> bool {
        self.account().is_some_and(|own| own.lineage().any(|it| it.id() == account))
    }

    /// The pass that allocated the bytes, unless they have left its account.
    #[cfg(extension)]
    pub(crate) fn pass(&self) -> Option<Pass> {
        self.account()?.pass
    }

    #[cfg(extension)]
    fn account(&self) -> Option<&Account> {
        // SAFETY: the charge keeps its account alive until `leave_account`, and the extension
        // calls both that and this under the GIL.
        unsafe { self.account.load(Relaxed).as_ref() }
    }

    /// Takes the bytes out of every account. They still count in the process total.
    pub(crate) fn leave_account(&self) {
        self.refund(self.account.swap(ptr::null_mut(), AcqRel));
    }

    #[inline]
    fn refund(&self, account: *mut Account) {
        let Some(pointer) = NonNull::new(account) else { return };
        // SAFETY: the account is alive until this charge is taken off its count of blocks.
        let account = unsafe { pointer.as_ref() };
        account.lineage().for_each(|account| account.meter.subtract(self.bytes));
        if account.own_bytes.fetch_sub(self.bytes, Relaxed) & CLOSED != 0 {
            account.add_to_leftover(0, -(self.bytes as isize));
        }
        let pass = account.pass;
        let blocks_before = account.own_blocks.fetch_sub(1, AcqRel);
        if blocks_before & CLOSED != 0 {
            if let Some(pass) = pass {
                pass.leftover.blocks.fetch_sub(1, Relaxed);
            }
            if blocks_before == CLOSED + 1 {
                // SAFETY: the last block gives up the reference that the blocks shared.
                unsafe { Arc::decrement_strong_count(pointer.as_ptr()) };
            }
        }
    }
}

impl Drop for Charge {
    #[inline]
    fn drop(&mut self) {
        let account = std::mem::take(self.account.get_mut());
        self.refund(account);
        #[cfg(extension)]
        TOTAL.subtract(self.bytes);
    }
}
