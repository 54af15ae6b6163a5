//! Handles on accounts: byte counts, peaks and limits, nested as scopes are.

use std::sync::Arc;

use super::chain::Link;
use super::device::{Device, Limits};
use super::observer::Observer;
use super::refusal::AccountId;
use super::totals::Pass;
use super::tree::{Index, Tree};

/// Reads an account. Its figures stay exact, even after it closes, for as long as one of these
/// lives.
pub struct Account {
    id: AccountId,
    /// Whether it or an ancestor was opened with a limit.
    is_limited: bool,
    /// The one in a [`Budget`] closes the account as it goes.
    is_opener: bool,
    /// Its own, inside those of the accounts around it.
    observers: Option<Arc<Link<Arc<dyn Observer>>>>,
    /// No observer needs to hear of a smaller block.
    pub(super) smallest_observed: usize,
}

impl Account {
    #[inline]
    pub fn id(&self) -> AccountId {
        self.id
    }

    #[inline]
    pub(super) fn is_limited(&self) -> bool {
        self.is_limited
    }

    /// As [`Self::live_on`] the CPU.
    #[inline]
    pub fn live(&self) -> usize {
        self.live_on(Device::CPU)
    }

    /// The bytes that are charged to it, or to an account inside it.
    #[inline]
    pub fn live_on(&self, device: Device) -> usize {
        self.read(device, Tree::live)
    }

    /// The most that [`Self::live_on`] has been.
    pub fn peak_on(&self, device: Device) -> usize {
        self.read(device, Tree::peak)
    }

    /// How many observers hear of its blocks: its own, and those of the accounts around it.
    pub fn observer_count(&self) -> usize {
        self.observers().count()
    }

    /// Innermost first.
    pub(super) fn observers(&self) -> impl Iterator<Item = &Arc<dyn Observer>> {
        self.observers.iter().flat_map(Link::links).map(|link| &link.value)
    }

    /// The CPU, then each GPU that has been asked for memory inside it.
    pub fn devices(&self) -> Vec<Device> {
        let mut devices = vec![Device::CPU];
        devices.extend(self.id.lock_forest().gpus_of(self.id.index()));
        devices.sort_unstable();
        devices
    }

    #[inline]
    fn read(&self, device: Device, figure: impl FnOnce(&Tree, Index) -> usize) -> usize {
        let mut forest = self.id.lock_forest();
        forest.find(self.id.index(), device).map_or(0, |index| figure(forest.tree(device), index))
    }
}

impl Clone for Account {
    fn clone(&self) -> Self {
        self.id.lock_forest().cpu.add_handle(self.id.index());
        Self { is_opener: false, observers: self.observers.clone(), ..*self }
    }
}

impl Drop for Account {
    #[inline]
    fn drop(&mut self) {
        let mut forest = self.id.lock_forest();
        if self.is_opener {
            forest.close(self.id.index());
        }
        forest.drop_handle(self.id.index());
    }
}

/// The right to close an account, held by the scope or arena that opened it.
pub struct Budget(Account);

impl Budget {
    /// With a limit on the CPU alone, if any.
    #[inline]
    pub fn open(parent: Option<&Budget>, limit: Option<usize>, pass: Option<Pass>) -> Self {
        Self::with_limits(parent.map(Self::account), &limit.into(), pass)
    }

    #[inline]
    pub fn with_limits(parent: Option<&Account>, limits: &Limits, pass: Option<Pass>) -> Self {
        let outer = parent.map_or_else(AccountId::thread_root, Account::id);
        let index = outer.lock_forest().open(outer.index(), limits, pass);
        Self(Account {
            id: outer.in_same_forest(index, Device::CPU),
            is_limited: !limits.is_empty() || parent.is_some_and(Account::is_limited),
            is_opener: true,
            observers: parent.and_then(|parent| parent.observers.clone()),
            smallest_observed: parent.map_or(usize::MAX, |parent| parent.smallest_observed),
        })
    }

    /// Call it before the account is cloned, charged, or has another opened inside it.
    pub fn observe(&mut self, observer: Arc<dyn Observer>) {
        self.0.smallest_observed = self.0.smallest_observed.min(observer.smallest_block());
        self.0.observers = Some(Link::permanent(observer, self.0.observers.take()));
    }

    #[inline]
    pub fn account(&self) -> &Account {
        &self.0
    }

    /// Lifts the limits. What is still charged stays so until it is freed. Closing twice is
    /// harmless.
    #[inline]
    pub fn close(&self) {
        self.0.id.lock_forest().close(self.0.id.index());
    }
}
