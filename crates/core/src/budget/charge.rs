//! The record that a block carries of who pays for it.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::account::Account;
use super::device::Device;
use super::observer::Observer;
use super::payer::{self, Payer};
use super::refusal::{AccountId, Refusal};
use super::shared::Entry;
use super::totals::{Pass, Total};
use super::tree::ROOT;

/// Set beside a charge's account once `keep` has been given its block.
const KEPT: usize = 1 << (usize::BITS - 1);
/// Likewise while its block is on disk, and counts for no bytes.
const SUSPENDED: usize = KEPT >> 1;

/// Bytes that count in their device's total, and in their accounts, until they are freed.
pub struct Charge {
    bytes: usize,
    /// An id in the device's tree, whose root stands for no account. It is atomic for [`KEPT`].
    account: AtomicUsize,
    others: Option<Box<Others>>,
}

/// Who else must hear when the bytes go.
struct Others {
    shared: Option<Arc<Entry>>,
    notes: Vec<(Arc<dyn Observer>, u64)>,
}

/// Bytes that are set aside for an allocation which may yet fail. They count against limits, but
/// in no peak.
pub struct Reservation(ManuallyDrop<Charge>);

impl Reservation {
    /// Checks every limit and takes the bytes in one step, so threads cannot exceed one together.
    #[inline(always)]
    pub fn new(payer: Payer<'_>, device: Device, bytes: usize) -> Result<Self, Refusal> {
        let Some(own) = payer.sole_account(bytes).map(Account::id) else {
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
            None => AccountId::NOBODY.in_same_forest(ROOT, device),
        };
        let shared = payer.shared.map_or(Ok(None), |entry| entry.take(device, bytes))?;
        let others = Box::new(Others { shared, notes: Vec::new() });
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
    pub fn is_private(&self) -> bool {
        self.0.others.is_none()
    }

    /// The allocation has succeeded.
    #[inline(always)]
    pub fn commit(self, payer: Payer<'_>) -> Charge {
        // SAFETY: the reservation is never dropped, so nothing uses the charge in it again.
        let mut charge = unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) };
        let (own, bytes) = (charge.account(), charge.bytes);
        if own.index() != ROOT {
            own.lock_forest().tree(own.device()).note_peak(own.index());
        }
        Total::on(own.device()).add(bytes);
        if let Some(others) = &mut charge.others {
            others.commit(payer, own.device(), bytes);
        }
        charge
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.leave_accounts();
    }
}

impl Charge {
    /// For CPU memory that is already in hand. It is one step too, as a [`Reservation`] is.
    #[inline(always)]
    pub fn new(payer: Payer<'_>, bytes: usize) -> Result<Self, Refusal> {
        let Some(account) = payer.sole_account(bytes).map(Account::id) else {
            return Self::with_others(payer, bytes);
        };
        let mut forest = account.lock_forest();
        if let Err(excess) = forest.cpu.charge(account.index(), bytes) {
            return Err(payer::refusal(&forest, account, Device::CPU, bytes, excess));
        }
        drop(forest);
        Total::on(Device::CPU).add(bytes);
        Ok(Self { bytes, account: AtomicUsize::new(account.0), others: None })
    }

    #[inline(never)]
    fn with_others(payer: Payer<'_>, bytes: usize) -> Result<Self, Refusal> {
        Ok(Reservation::new(payer, Device::CPU, bytes)?.commit(payer))
    }

    #[inline]
    pub fn bytes(&self) -> usize {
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
        if *self.account.get_mut() & (KEPT | SUSPENDED) != 0 {
            self.clear_marks();
        }
        self.leave_accounts();
        Total::on(self.account().device()).subtract(self.bytes);
    }

    #[inline(always)]
    fn leave_accounts(&mut self) {
        let account = self.account();
        // Observers hear first, so that their sums never exceed the account's.
        if let Some(others) = self.others.take() {
            others.refund(account.device(), self.bytes);
        }
        if account.index() != ROOT {
            account.lock_forest().tree(account.device()).refund(account.index(), self.bytes);
        }
    }

    #[inline]
    fn account(&self) -> AccountId {
        AccountId(self.account.load(Relaxed) & !(KEPT | SUSPENDED))
    }

    /// The bytes go on counting, but are meant to stay, so they are no pass's leftover.
    pub fn keep(&self) {
        if self.account.fetch_or(KEPT, Relaxed) & KEPT == 0 {
            self.start_keeping();
        }
    }

    pub fn is_kept(&self) -> bool {
        self.account.load(Relaxed) & KEPT != 0
    }

    fn start_keeping(&self) {
        self.pass().inspect(|pass| pass.leftover.remove_block(self.counted()));
        Total::on(self.account().device()).kept.fetch_add(self.counted(), Relaxed);
    }

    /// The account knows nothing of `keep`, and will take the block off the leftover again.
    fn stop_keeping(&self) {
        self.pass().inspect(|pass| pass.leftover.add(1, self.counted()));
        Total::on(self.account().device()).kept.fetch_sub(self.counted(), Relaxed);
    }

    #[cold]
    fn clear_marks(&mut self) {
        if self.is_kept() {
            self.stop_keeping();
        }
        self.bytes = self.counted();
    }

    fn counted(&self) -> usize {
        if self.account.load(Relaxed) & SUSPENDED == 0 { self.bytes } else { 0 }
    }

    /// For a block of the CPU's that has moved to disk. Says `false` if it was suspended already.
    pub(crate) fn suspend(&mut self) -> bool {
        let (account, bytes) = (self.account(), self.counted());
        if bytes == 0 {
            return false;
        }
        if let Some(others) = &self.others {
            others.shared.as_ref().inspect(|entry| entry.refund(Device::CPU, bytes));
            others.notes.iter().for_each(|(observer, note)| observer.moved_out(*note, bytes));
        }
        if account.index() != ROOT {
            // An empty block takes its place, so that the account lasts.
            let mut forest = account.lock_forest();
            forest.cpu.take(account.index(), 0);
            forest.cpu.refund(account.index(), bytes);
        }
        Total::on(Device::CPU).subtract(bytes);
        self.toggle_suspended();
        true
    }

    /// Undoes [`Self::suspend`], if the limits allow. It does nothing to any other charge.
    pub(crate) fn resume(&mut self) -> Result<(), Refusal> {
        let (account, bytes) = (self.account(), self.bytes);
        if self.counted() == bytes {
            return Ok(());
        }
        let mut forest = (account.index() != ROOT).then(|| account.lock_forest());
        forest.as_mut().map(|it| payer::admit(it, account, Device::CPU, bytes)).transpose()?;
        if let Some(Others { shared: shared @ Some(_), .. }) = self.others.as_deref_mut() {
            *shared = shared.as_ref().map_or(Ok(None), |entry| entry.take(Device::CPU, bytes))?;
        }
        if let Some(mut forest) = forest {
            forest.cpu.take(account.index(), bytes);
            forest.cpu.refund(account.index(), 0);
            forest.cpu.note_peak(account.index());
        }
        if let Some(others) = &self.others {
            others.shared.as_ref().inspect(|entry| entry.note_peak(Device::CPU));
            others.notes.iter().for_each(|(observer, note)| observer.moved_in(*note, bytes));
        }
        Total::on(Device::CPU).add(bytes);
        self.toggle_suspended();
        Ok(())
    }

    fn toggle_suspended(&mut self) {
        let is_kept = self.is_kept();
        is_kept.then(|| self.stop_keeping());
        *self.account.get_mut() ^= SUSPENDED;
        is_kept.then(|| self.start_keeping());
    }

    /// Whether the bytes count in this account, directly or through one inside it.
    pub fn is_within(&self, account: AccountId) -> bool {
        if account.is_shared_budget() {
            let entries = self.others.iter().flat_map(|others| &others.shared);
            return entries.flat_map(Entry::links).any(|entry| entry.value.id == account);
        }
        let (own, mut forest) = (self.account(), account.lock_forest());
        let Some(outer) = forest.find(account.index(), own.device()) else { return false };
        own == account.in_same_forest(own.index(), own.device())
            && forest.tree(own.device()).is_within(own.index(), outer)
    }

    /// The pass that allocated the bytes.
    pub fn pass(&self) -> Option<Pass> {
        let own = Some(self.account()).filter(|own| own.index() != ROOT)?;
        own.lock_forest().tree(own.device()).pass(own.index())
    }

    /// What this observer noted of the block.
    pub fn note_of(&self, observer: &dyn Observer) -> Option<u64> {
        let notes = &self.others.as_ref()?.notes;
        notes.iter().find(|it| std::ptr::addr_eq(&*it.0, observer)).map(|it| it.1)
    }

    /// Those that follow the block, innermost first.
    pub fn observers(&self) -> impl Iterator<Item = &Arc<dyn Observer>> {
        self.others.iter().flat_map(|others| &others.notes).map(|it| &it.0)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.refund_in_place();
    }
}

impl Others {
    #[inline(never)]
    fn commit(&mut self, payer: Payer<'_>, device: Device, bytes: usize) {
        self.shared.as_ref().inspect(|entry| entry.note_peak(device));
        for observer in payer.observers() {
            self.notes.extend(observer.charged(device, bytes).map(|note| (observer.clone(), note)));
        }
    }

    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "it keeps the freeing out of the caller's code")]
    fn refund(self: Box<Self>, device: Device, bytes: usize) {
        self.shared.as_ref().inspect(|entry| entry.refund(device, bytes));
        self.notes.iter().for_each(|(observer, note)| observer.refunded(*note, device, bytes));
    }
}
