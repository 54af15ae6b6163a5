//! Handles on accounts: byte counts, peaks and limits, nested as scopes are.

use std::mem::ManuallyDrop;

use super::leftover::Pass;
use super::refusal::{AccountId, OverLimit, Refusal};
use super::tree::{Excess, UNLIMITED};

/// Reads an account. Its figures stay exact, even after it closes, for as long as one of these lives.
pub(crate) struct Account {
    id: AccountId,
    /// Whether it or an ancestor was opened with a limit.
    is_limited: bool,
}

impl Account {
    #[inline]
    pub(crate) fn id(&self) -> AccountId {
        self.id
    }

    /// The bytes that are charged to it, or to an account inside it.
    #[inline]
    pub(crate) fn live(&self) -> usize {
        self.id.lock_tree().live(self.id.index())
    }

    /// The most that [`Self::live`] has been.
    pub(crate) fn peak(&self) -> usize {
        self.id.lock_tree().peak(self.id.index())
    }

    /// Refuses early what a limit forbids. It reserves nothing: only a `Charge` does.
    #[inline]
    pub(crate) fn admit(&self, requested: usize) -> Result<(), Refusal> {
        if !self.is_limited {
            return Ok(());
        }
        let admitted = self.id.lock_tree().admit(self.id.index(), requested);
        admitted.map_err(|excess| self.refusal(excess, requested))
    }

    #[inline(always)]
    pub(super) fn charge(&self, requested: usize) -> Result<(), Refusal> {
        let charged = self.id.lock_tree().charge(self.id.index(), requested);
        charged.map_err(|excess| self.refusal(excess, requested))
    }

    #[inline]
    fn refusal(&self, excess: Excess, requested: usize) -> Refusal {
        match excess {
            Excess::Limit { index, limit, live } => {
                let account = self.id.in_same_tree(index);
                Refusal::OverLimit(OverLimit { requested, limit, live, account })
            }
            Excess::Overflow => Refusal::Exhausted { requested },
        }
    }
}

impl Clone for Account {
    fn clone(&self) -> Self {
        self.id.lock_tree().add_handle(self.id.index());
        Self { ..*self }
    }
}

impl Drop for Account {
    #[inline]
    fn drop(&mut self) {
        self.id.lock_tree().drop_handle(self.id.index());
    }
}

/// The right to charge an account and to close it, held by the scope or arena that opened it.
pub(crate) struct Budget(ManuallyDrop<Account>);

impl Budget {
    #[inline]
    pub(crate) fn open(parent: Option<&Budget>, limit: Option<usize>, pass: Option<Pass>) -> Self {
        let is_limited = limit.is_some() || parent.is_some_and(|parent| parent.0.is_limited);
        let parent = parent.map_or_else(AccountId::thread_root, |parent| parent.0.id);
        let index = parent.lock_tree().open(parent.index(), limit.unwrap_or(UNLIMITED), pass);
        Self(ManuallyDrop::new(Account { id: parent.in_same_tree(index), is_limited }))
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        &self.0
    }

    /// Lifts the limit. What is still charged stays so until it is freed. Closing twice is harmless.
    #[inline]
    pub(crate) fn close(&self) {
        self.0.id.lock_tree().close(self.0.id.index());
    }
}

impl Drop for Budget {
    #[inline]
    fn drop(&mut self) {
        // One lock serves both, in place of the account's own drop.
        let (mut tree, index) = (self.0.id.lock_tree(), self.0.id.index());
        tree.close(index);
        tree.drop_handle(index);
    }
}
