//! All the accounts that one allocation counts in.

use std::sync::Arc;

use super::account::{Account, Budget};
use super::device::Device;
use super::forest::Forest;
use super::observer::Observer;
use super::refusal::{AccountId, Failure, OverLimit, Refusal};
use super::shared::Entry;
use super::tree::Excess;

#[derive(Clone, Copy, Default)]
pub struct Payer<'a> {
    /// That of the arena or scope.
    pub account: Option<&'a Account>,
    pub shared: Option<&'a Arc<Entry>>,
}

impl<'a> From<&'a Budget> for Payer<'a> {
    #[inline]
    fn from(budget: &'a Budget) -> Self {
        Self { account: Some(budget.account()), shared: None }
    }
}

impl<'a> Payer<'a> {
    #[inline]
    pub fn is_nobody(self) -> bool {
        self.account.is_none() && self.shared.is_none()
    }

    pub fn may_refuse(self) -> bool {
        self.limited_account().is_some() || self.shared.is_some()
    }

    /// Refuses early what a limit on the CPU forbids. It reserves nothing: only a `Charge` does.
    #[inline]
    pub(crate) fn admit(self, bytes: usize) -> Result<(), Refusal> {
        if let Some(id) = self.limited_account() {
            admit(&mut id.lock_forest(), id, Device::CPU, bytes)?;
        }
        self.shared.map_or(Ok(()), |entry| entry.admit(Device::CPU, bytes))
    }

    /// The least room on the CPU under a limit that is at least half used.
    #[inline]
    pub(crate) fn tight_room(self) -> Option<usize> {
        let room = |id: AccountId| id.lock_forest().tree(Device::CPU).tight_room(id.index());
        let own = self.limited_account().and_then(room);
        own.into_iter().chain(self.shared.and_then(Entry::tight_room)).min()
    }

    /// Runs `attempt` until it succeeds, or no observer can make more room for it.
    #[inline(always)]
    pub fn pay<T>(self, attempt: impl Fn() -> Result<T, Refusal>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Ok(paid) => return Ok(paid),
                Err(refusal) => self.make_room(refusal)?,
            }
        }
    }

    #[cold]
    fn make_room(self, refusal: Refusal) -> Result<(), Failure> {
        if let Refusal::OverLimit(over) = refusal {
            for observer in self.observers() {
                if observer.make_room(&over)? {
                    return Ok(());
                }
            }
            let mut budgets = self.shared.into_iter().flat_map(Entry::links).map(|it| &it.value);
            budgets.find(|it| it.id == over.account).inspect(|it| it.count_refusal(over.device));
        }
        Err(Failure::Refused(refusal))
    }

    /// The one account that pays, if nothing else needs to know.
    #[inline(always)]
    pub(super) fn sole_account(self, bytes: usize) -> Option<&'a Account> {
        self.account.filter(|account| self.shared.is_none() && bytes < account.smallest_observed)
    }

    #[inline]
    pub fn observers(self) -> impl Iterator<Item = &'a Arc<dyn Observer>> {
        self.account.into_iter().flat_map(Account::observers)
    }

    #[inline]
    fn limited_account(self) -> Option<AccountId> {
        self.account.filter(|account| account.is_limited()).map(Account::id)
    }
}

/// Returns the account's id in the device's tree, if `bytes` more would fit there.
#[inline(always)]
pub(super) fn admit(
    forest: &mut Forest,
    account: AccountId,
    device: Device,
    bytes: usize,
) -> Result<AccountId, Refusal> {
    let index = forest.find_or_add(account.index(), device);
    match forest.tree(device).admit(index, bytes) {
        Ok(()) => Ok(account.in_same_forest(index, device)),
        Err(excess) => Err(refusal(forest, account, device, bytes, excess)),
    }
}

#[cold]
pub(super) fn refusal(
    forest: &Forest,
    payer: AccountId,
    device: Device,
    requested: usize,
    excess: Excess,
) -> Refusal {
    let Excess::Limit { index, limit, live } = excess else {
        return Refusal::Exhausted { requested };
    };
    let account = payer.in_same_forest(forest.account_at(index, device), Device::CPU);
    Refusal::OverLimit(OverLimit { requested, limit, live, account, device })
}
