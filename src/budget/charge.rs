//! The record that a block carries of who pays for it.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::account::Budget;
use super::refusal::{AccountId, Refusal};
#[cfg(extension)]
use super::{leftover::Pass, total::TOTAL, tree::Tree};

/// The id of a root, which is never charged.
const NO_ACCOUNT: usize = 0;

/// Bytes that count in the process total, and in an account unless they have left it.
pub(crate) struct Charge {
    bytes: usize,
    /// Atomic, because two threads can each `keep` a handle on the same storage.
    account: AtomicUsize,
}

impl Charge {
    /// Checks the limits and takes the bytes in one step, so threads cannot exceed one together.
    #[inline(always)]
    pub(crate) fn new(budget: Option<&Budget>, bytes: usize) -> Result<Self, Refusal> {
        let account = match budget.map(Budget::account) {
            Some(account) => account.charge(bytes).map(|()| account.id().0)?,
            None => NO_ACCOUNT,
        };
        #[cfg(extension)]
        TOTAL.add(bytes);
        Ok(Self { bytes, account: AtomicUsize::new(account) })
    }

    #[cfg(extension)]
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Does what dropping it does, but without a call, and returns the bytes.
    #[inline(always)]
    pub(crate) fn refund(self) -> usize {
        let mut charge = ManuallyDrop::new(self);
        charge.refund_in_place();
        charge.bytes
    }

    #[inline(always)]
    fn refund_in_place(&mut self) {
        refund_to(*self.account.get_mut(), self.bytes);
        #[cfg(extension)]
        TOTAL.subtract(self.bytes);
    }

    /// Whether the bytes count in this account, directly or through one inside it.
    #[cfg(extension)]
    pub(crate) fn is_within(&self, account: AccountId) -> bool {
        let is_within = |tree: &mut Tree, own: AccountId| {
            own.in_same_tree(account.index()) == account
                && tree.is_within(own.index(), account.index())
        };
        self.with_account(is_within) == Some(true)
    }

    /// The pass that allocated the bytes, unless they have left its account.
    #[cfg(extension)]
    pub(crate) fn pass(&self) -> Option<Pass> {
        self.with_account(|tree, own| tree.pass(own.index()))?
    }

    #[cfg(extension)]
    fn with_account<R>(&self, work: impl FnOnce(&mut Tree, AccountId) -> R) -> Option<R> {
        let own = AccountId(self.account.load(Relaxed));
        let mut tree = own.lock_tree();
        // Another thread may have taken the bytes out, and the account with them, before the lock.
        (self.account.load(Relaxed) != NO_ACCOUNT).then(|| work(&mut tree, own))
    }

    /// Takes the bytes out of every account. They still count in the process total.
    pub(crate) fn leave_account(&self) {
        refund_to(self.account.swap(NO_ACCOUNT, Relaxed), self.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.refund_in_place();
    }
}

#[inline(always)]
fn refund_to(account: usize, bytes: usize) {
    if account != NO_ACCOUNT {
        let account = AccountId(account);
        account.lock_tree().refund(account.index(), bytes);
    }
}
