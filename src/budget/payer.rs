//! All the accounts that one allocation counts in.

use std::sync::Arc;

use super::account::{Account, Budget};
use super::device::Device;
use super::forest::Forest;
use super::observer::Observer;
use super::refusal::{AccountId, OverLimit, Refusal};
use super::shared::{Entry, SharedBudget};
use super::tree::Excess;

#[derive(Clone, Copy, Default)]
pub(crate) struct Payer<'a> {
    /// That of the arena or scope.
    pub(crate) account: Option<&'a Account>,
    pub(crate) shared: Option<&'a Arc<Entry>>,
}

/// Why an allocation fails for good.
pub(crate) enum Failure {
    Refused(Refusal),
    /// An observer could not make room, for this reason.
    NoRoom(String),
}

impl<'a> From<&'a Budget> for Payer<'a> {
    #[inline]
    fn from(budget: &'a Budget) -> Self {
        Self { account: Some(budget.account()), shared: None }
    }
}

impl<'a> Payer<'a> {
    #[inline]
    pub(crate) fn is_nobody(self) -> bool {
        self.account.is_none() && self.shared.is_none()
    }

    /// Refuses early what a limit on the CPU forbids. It reserves nothing: only a `Charge` does.
    #[inline]
    pub(crate) fn admit(self, bytes: usize) -> Result<(), Refusal> {
        let admit = |id: AccountId| admit(&mut id.lock_forest(), id, Device::CPU, bytes).map(drop);
        self.accounts().filter(|it| it.is_limited()).map(Account::id).try_for_each(admit)
    }

    /// The least room on the CPU under a limit that is at least half used.
    #[inline]
    pub(crate) fn tight_room(self) -> Option<usize> {
        let room = |id: AccountId| id.lock_forest().tree(Device::CPU).tight_room(id.index());
        self.accounts().filter(|it| it.is_limited()).map(Account::id).filter_map(room).min()
    }

    /// Runs `attempt` until it succeeds, or no observer can make more room for it.
    #[inline(always)]
    pub(crate) fn pay<T>(self, attempt: impl Fn() -> Result<T, Refusal>) -> Result<T, Failure> {
        loop {
            match attempt() {
                Ok(paid) => return Ok(paid),
                Err(refusal) => self.make_room(refusal)?,
            }
        }
    }

    /// The shared budget that has this account.
    pub(crate) fn shared_budget(self, account: AccountId) -> Option<&'a SharedBudget> {
        self.shared_budgets().find(|budget| budget.account().id() == account)
    }

    #[cold]
    fn make_room(self, refusal: Refusal) -> Result<(), Failure> {
        if let Refusal::OverLimit(over) = refusal {
            for observer in self.observers() {
                if observer.make_room(&over).map_err(Failure::NoRoom)? {
                    return Ok(());
                }
            }
            self.shared_budget(over.account).inspect(|it| it.count_refusal(over.device));
        }
        Err(Failure::Refused(refusal))
    }

    /// The one account that pays, if nothing else needs to know.
    #[inline(always)]
    pub(super) fn sole_account(self, bytes: usize) -> Option<&'a Account> {
        self.account.filter(|account| self.shared.is_none() && bytes < account.smallest_observed)
    }

    #[inline]
    pub(super) fn shared_budgets(self) -> impl Iterator<Item = &'a SharedBudget> {
        self.shared.into_iter().flat_map(Entry::budgets).map(Arc::as_ref)
    }

    #[inline]
    pub(crate) fn observers(self) -> impl Iterator<Item = &'a Arc<dyn Observer>> {
        self.account.into_iter().flat_map(|account| account.observers.iter())
    }

    #[inline]
    fn accounts(self) -> impl Iterator<Item = &'a Account> {
        self.account.into_iter().chain(self.shared_budgets().map(SharedBudget::account))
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
