//! Handles on accounts: byte counts, peaks and limits, nested as scopes are.

#[cfg(extension)]
use std::sync::Arc;

use super::device::Device;
use super::leftover::Pass;
use super::limits::Limits;
#[cfg(extension)]
use super::observer::Observer;
use super::observer::Observers;
use super::refusal::AccountId;
use super::tree::{Index, Tree};

/// Reads an account. Its figures stay exact, even after it closes, for as long as one of these lives.
pub(crate) struct Account {
    id: AccountId,
    /// Whether it or an ancestor was opened with a limit.
    is_limited: bool,
    /// The one in a [`Budget`] closes the account as it goes.
    is_opener: bool,
    pub(super) observers: Observers,
    /// No observer needs to hear of a smaller block.
    pub(super) smallest_observed: usize,
}

impl Account {
    #[inline]
    pub(crate) fn id(&self) -> AccountId {
        self.id
    }

    #[inline]
    pub(crate) fn is_limited(&self) -> bool {
        self.is_limited
    }

    /// As [`Self::live_on`] the CPU.
    #[cfg(extension)]
    #[inline]
    pub(crate) fn live(&self) -> usize {
        self.live_on(Device::CPU)
    }

    /// As [`Self::peak_on`] the CPU.
    #[cfg(all(test, extension))]
    pub(crate) fn peak(&self) -> usize {
        self.peak_on(Device::CPU)
    }

    /// The bytes that are charged to it, or to an account inside it.
    #[inline]
    pub(crate) fn live_on(&self, device: Device) -> usize {
        self.read(device, Tree::live)
    }

    /// The most that [`Self::live_on`] has been.
    pub(crate) fn peak_on(&self, device: Device) -> usize {
        self.read(device, Tree::peak)
    }

    /// The CPU, then each GPU that has been asked for memory inside it.
    #[cfg(extension)]
    pub(crate) fn devices(&self) -> Vec<Device> {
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
pub(crate) struct Budget(Account);

impl Budget {
    /// With a limit on the CPU alone, if any.
    #[cfg(any(test, not(extension)))]
    #[inline]
    pub(crate) fn open(parent: Option<&Budget>, limit: Option<usize>, pass: Option<Pass>) -> Self {
        Self::with_limits(parent, &limit.into(), pass)
    }

    #[inline]
    pub(crate) fn with_limits(
        parent: Option<&Budget>,
        limits: &Limits,
        pass: Option<Pass>,
    ) -> Self {
        let Some(Self(parent)) = parent else {
            return Self::under(AccountId::thread_root(), limits, pass);
        };
        let mut budget = Self::under(parent.id, limits, pass);
        budget.0.is_limited |= parent.is_limited;
        budget.0.observers = parent.observers.clone();
        budget.0.smallest_observed = parent.smallest_observed;
        budget
    }

    #[inline]
    pub(super) fn under(parent: AccountId, limits: &Limits, pass: Option<Pass>) -> Self {
        let index = parent.lock_forest().open(parent.index(), limits, pass);
        Self(Account {
            id: parent.in_same_forest(index, Device::CPU),
            is_limited: !limits.is_empty(),
            is_opener: true,
            observers: Observers::default(),
            smallest_observed: usize::MAX,
        })
    }

    /// Call it before the account is cloned, charged, or has another opened inside it.
    #[cfg(extension)]
    pub(crate) fn observe(&mut self, observer: Arc<dyn Observer>) {
        self.0.smallest_observed = self.0.smallest_observed.min(observer.smallest_block());
        self.0.observers.push(observer);
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        &self.0
    }

    /// Lifts the limits. What is still charged stays so until it is freed. Closing twice is harmless.
    #[inline]
    pub(crate) fn close(&self) {
        self.0.id.lock_forest().close(self.0.id.index());
    }
}
