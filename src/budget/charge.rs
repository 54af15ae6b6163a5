//! The record that a block carries of who pays for it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::device::Device;
use super::observer::Observer;
use super::payer::{self, Payer};
use super::refusal::{AccountId, Refusal};
use super::tree::ROOT;
#[cfg(extension)]
use super::{forest::Forest, leftover::Pass, total::Total};

/// Bytes that count in their device's total, and in accounts unless they have left them.
pub(crate) struct Charge {
    bytes: usize,
    /// An id in the device's tree, whose root stands for no account. It is atomic because two
    /// threads can each `keep` a handle on the same storage.
    account: AtomicUsize,
    others: Option<Box<Others>>,
}

/// Who else must hear when the bytes go.
#[derive(Default)]
struct Others {
    shared: Vec<AccountId>,
    notes: Vec<(Arc<dyn Observer>, u64)>,
    have_heard: AtomicBool,
}

/// Bytes that are set aside for an allocation which may yet fail. They count against limits, but
/// in no peak.
pub(crate) struct Reservation(ManuallyDrop<Charge>);

impl Reservation {
    /// Checks every limit and takes the bytes in one step, so threads cannot exceed one together.
    #[inline(always)]
    pub(crate) fn new(payer: Payer<'_>, device: Device, bytes: usize) -> Result<Self, Refusal> {
        let Some(own) = payer.sole_account(bytes).map(|account| account.id()) else {
            return Self::with_others(payer, device, bytes);
        };
        let mut forest = own.lock_forest();
        let account = payer::admit(&mut forest, own, device, bytes)?;
        forest.tree(device).take(account.index(), bytes);
        Ok(Self::of(account, bytes, None))
    }

    #[inline(never)]
    fn with_others(payer: Payer<'_>, device: Device, bytes: usize) -> Result<Self, Refusal> {
        let mut own = payer.account.map(|account| (account.id(), account.id().lock_forest()));
        let account = match &mut own {
            Some((account, forest)) => payer::admit(forest, *account, device, bytes)?,
            None => AccountId::SHARED_ROOT.in_same_forest(ROOT, device),
        };
        let others = match payer.shared {
            Some(_) => Others::reserve(payer, device, bytes)?,
            None => Box::default(),
        };
        if let Some((_, forest)) = &mut own {
            forest.tree(device).take(account.index(), bytes);
        }
        Ok(Self::of(account, bytes, Some(others)))
    }

    #[inline(always)]
    fn of(account: AccountId, bytes: usize, others: Option<Box<Others>>) -> Self {
        Self(ManuallyDrop::new(Charge { bytes, account: AtomicUsize::new(account.0), others }))
    }

    /// Whether one account pays and nothing watches it, so that `commit` needs no payer.
    #[inline(always)]
    pub(crate) fn is_private(&self) -> bool {
        self.0.others.is_none()
    }

    /// The allocation has succeeded.
    #[inline(always)]
    pub(crate) fn commit(self, payer: Payer<'_>) -> Charge {
        // SAFETY: the reservation is never dropped, so nothing uses the charge in it again.
        let mut charge = unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) };
        let (own, bytes) = (charge.account(), charge.bytes);
        if own.index() != ROOT {
            note_peak(own);
        }
        #[cfg(extension)]
        Total::on(own.device()).add(bytes);
        if let Some(others) = &mut charge.others {
            others.commit(payer, own.device(), bytes);
        }
        charge
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.leave_account();
        self.0.others = None;
    }
}

impl Charge {
    /// For CPU memory that is already in hand. It is one step too, as a [`Reservation`] is.
    #[inline(always)]
    pub(crate) fn new(payer: Payer<'_>, bytes: usize) -> Result<Self, Refusal> {
        let Some(account) = payer.sole_account(bytes).map(|account| account.id()) else {
            return Self::with_others(payer, bytes);
        };
        let mut forest = account.lock_forest();
        if let Err(excess) = forest.cpu.charge(account.index(), bytes) {
            return Err(payer::refusal(&forest, account, Device::CPU, bytes, excess));
        }
        drop(forest);
        #[cfg(extension)]
        Total::on(Device::CPU).add(bytes);
        Ok(Self { bytes, account: AtomicUsize::new(account.0), others: None })
    }

    #[inline(never)]
    fn with_others(payer: Payer<'_>, bytes: usize) -> Result<Self, Refusal> {
        Ok(Reservation::new(payer, Device::CPU, bytes)?.commit(payer))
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
        let account = AccountId(*self.account.get_mut());
        // Observers hear first, so that their sums never exceed the account's.
        if let Some(others) = self.others.take() {
            others.refund_and_drop(account.device(), self.bytes);
        }
        refund_to(account, self.bytes);
        #[cfg(extension)]
        Total::on(account.device()).subtract(self.bytes);
    }

    /// Takes the bytes out of every account. They still count in their device's total.
    pub(crate) fn leave_account(&self) {
        let account = AccountId(self.account.fetch_and(AccountId::TREE, Relaxed));
        self.others.as_ref().inspect(|others| others.refund(account.device(), self.bytes));
        refund_to(account, self.bytes);
    }

    #[inline]
    fn account(&self) -> AccountId {
        AccountId(self.account.load(Relaxed))
    }
}

#[cfg(extension)]
impl Charge {
    /// Whether the bytes count in this account, directly or through one inside it.
    pub(crate) fn is_within(&self, account: AccountId) -> bool {
        let device = self.account().device();
        let mut forest = account.lock_forest();
        let Some(outer) = forest.find(account.index(), device) else { return false };
        let in_shared = |it: &Others| it.shared.contains(&account.in_same_forest(outer, device));
        // Read under the lock: another thread may take the bytes out, and their account with them.
        let own = self.account();
        let is_in_forest = own == account.in_same_forest(own.index(), device);
        self.remaining_others().is_some_and(in_shared)
            || (is_in_forest
                && own.index() != ROOT
                && forest.tree(device).is_within(own.index(), outer))
    }

    /// The pass that allocated the bytes, unless they have left its account.
    pub(crate) fn pass(&self) -> Option<Pass> {
        let forest: &mut Forest = &mut self.account().lock_forest();
        // As above.
        let own = Some(self.account()).filter(|own| own.index() != ROOT)?;
        forest.tree(own.device()).pass(own.index())
    }

    /// What this observer noted of the block, unless the bytes have left its account.
    pub(crate) fn note_of(&self, observer: &dyn Observer) -> Option<u64> {
        let notes = &self.remaining_others()?.notes;
        notes.iter().find(|it| std::ptr::addr_eq(&*it.0, observer)).map(|it| it.1)
    }

    /// Those that follow the block, innermost first.
    pub(crate) fn observers(&self) -> impl Iterator<Item = &Arc<dyn Observer>> {
        self.remaining_others().into_iter().flat_map(|others| &others.notes).map(|it| &it.0)
    }

    fn remaining_others(&self) -> Option<&Others> {
        self.others.as_deref().filter(|others| !others.have_heard.load(Relaxed))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.refund_in_place();
    }
}

impl Others {
    fn reserve(payer: Payer<'_>, device: Device, bytes: usize) -> Result<Box<Self>, Refusal> {
        let mut others = Box::<Self>::default();
        let mut forest = AccountId::SHARED_ROOT.lock_forest();
        for budget in payer.shared_budgets() {
            let account = payer::admit(&mut forest, budget.account().id(), device, bytes)?;
            if !others.shared.contains(&account) {
                others.shared.push(account);
            }
        }
        for account in &others.shared {
            forest.tree(device).take(account.index(), bytes);
        }
        Ok(others)
    }

    #[inline(never)]
    fn commit(&mut self, payer: Payer<'_>, device: Device, bytes: usize) {
        self.shared.iter().copied().for_each(note_peak);
        for observer in payer.observers() {
            self.notes.extend(observer.charged(device, bytes).map(|note| (observer.clone(), note)));
        }
    }

    fn refund(&self, device: Device, bytes: usize) {
        if !self.have_heard.swap(true, Relaxed) {
            self.shared.iter().for_each(|&account| refund_to(account, bytes));
            self.notes.iter().for_each(|(observer, note)| observer.refunded(*note, device, bytes));
        }
    }

    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "it keeps the freeing out of the caller's code")]
    fn refund_and_drop(self: Box<Self>, device: Device, bytes: usize) {
        self.refund(device, bytes);
    }
}

#[inline(always)]
fn note_peak(account: AccountId) {
    account.lock_forest().tree(account.device()).note_peak(account.index());
}

#[inline(always)]
fn refund_to(account: AccountId, bytes: usize) {
    if account.index() != ROOT {
        account.lock_forest().tree(account.device()).refund(account.index(), bytes);
    }
}
