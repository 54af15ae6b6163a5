//! Budgets that many threads and tasks draw on at once, beside their own arenas' accounts.

// Only Python has them, but every charge must allow for them.
#![cfg_attr(not(extension), expect(dead_code))]

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::account::{Account, Budget};
use super::device::Device;
use super::limits::Limits;
use super::refusal::AccountId;

pub(crate) struct SharedBudget {
    budget: Budget,
    /// As a message starts. `None` for one that only watches what passes an arena's limit by.
    pub(crate) description: Option<String>,
    refusals: [AtomicU64; Device::COUNT],
}

impl SharedBudget {
    pub(crate) fn new(limits: &Limits, description: Option<String>) -> Self {
        let budget = Budget::under(AccountId::SHARED_ROOT, limits, None);
        Self { budget, description, refusals: [const { AtomicU64::new(0) }; Device::COUNT] }
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        self.budget.account()
    }

    pub(crate) fn refusals_on(&self, device: Device) -> u64 {
        self.refusals[usize::from(device.0)].load(Relaxed)
    }

    pub(super) fn count_refusal(&self, device: Device) {
        self.refusals[usize::from(device.0)].fetch_add(1, Relaxed);
    }
}

/// One `with` of a shared budget, inside those that were open around it. Work that it started may
/// hold it for longer, but is covered only until it closes.
pub(crate) struct Entry {
    /// `None` hides the entries around it.
    budget: Option<Arc<SharedBudget>>,
    outer: Option<Arc<Entry>>,
    /// Its copies share this.
    is_open: Arc<AtomicBool>,
}

impl Entry {
    pub(crate) fn open(budget: Option<Arc<SharedBudget>>, around: Option<&Arc<Self>>) -> Arc<Self> {
        // Closed ones are left out, or a task that starts its successor would grow an endless chain.
        let outer = around.and_then(Self::without_closed);
        Arc::new(Self { budget, outer, is_open: Arc::new(AtomicBool::new(true)) })
    }

    /// The same for an entry and its copies, and different from that of any other that is alive.
    pub(crate) fn id(&self) -> usize {
        Arc::as_ptr(&self.is_open) as usize
    }

    fn without_closed(self: &Arc<Self>) -> Option<Arc<Self>> {
        let first = self.innermost_open()?;
        if iter::successors(Some(first), |it| it.outer.as_ref()).all(|it| it.is_open.load(Relaxed))
        {
            return Some(first.clone());
        }
        let open: Vec<_> = first.open_entries().collect();
        open.into_iter().rfold(None, |outer, it| {
            Some(Arc::new(Self { budget: it.budget.clone(), outer, is_open: it.is_open.clone() }))
        })
    }

    /// An entry that stands for all of these budgets, inside `around`.
    pub(crate) fn joining<'a>(
        budgets: impl Iterator<Item = &'a Arc<SharedBudget>>,
        around: Option<&Arc<Self>>,
    ) -> Option<Arc<Self>> {
        budgets
            .fold(around.cloned(), |around, it| Some(Self::open(Some(it.clone()), around.as_ref())))
    }

    pub(crate) fn close(&self) {
        self.is_open.store(false, Relaxed);
    }

    /// Itself, or else the nearest around it that is open.
    pub(crate) fn innermost_open(self: &Arc<Self>) -> Option<&Arc<Self>> {
        self.open_entries().next()
    }

    pub(crate) fn open_entries(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        iter::successors(Some(self), |it| it.outer.as_ref()).filter(|it| it.is_open.load(Relaxed))
    }

    /// Innermost first. One that was entered twice comes twice.
    pub(crate) fn budgets(self: &Arc<Self>) -> impl Iterator<Item = &Arc<SharedBudget>> {
        self.open_entries().map_while(|entry| entry.budget.as_ref())
    }
}

impl Drop for Entry {
    /// In a loop, since there may be too many to recurse through.
    fn drop(&mut self) {
        while let Some(mut outer) = self.outer.take().and_then(Arc::into_inner) {
            self.outer = outer.outer.take();
        }
    }
}
