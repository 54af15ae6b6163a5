//! Budgets that many threads and tasks draw on at once, beside their own arenas' accounts.
//!
//! One budget may be inside different others at once, so they form no tree. But the sums work as in
//! `tree`: each device has a running total, and the *path* of the chain that was charged last. A
//! charge costs the distance from that chain to its own, however deep both are.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::chain::Link;
use super::device::{Device, Limits};
use super::lock::SpinLock;
use super::refusal::{AccountId, OverLimit, Refusal};
use super::tree::UNLIMITED;
use crate::thresholds::MOST_TIGHT_LIMITS;

/// One `with` of a shared budget, inside those that were open around it.
pub type Entry = Link<Arc<SharedBudget>>;

pub struct SharedBudget {
    pub id: AccountId,
    /// As a message starts.
    pub description: String,
    pub limits: Limits,
    /// Locked only inside the lock of the paths, so never waited for.
    tallies: SpinLock<FxHashMap<Device, Tally>>,
}

/// What a budget has used on one device.
#[derive(Clone, Copy, Default, Debug, PartialEq)]
pub struct Figures {
    pub live: usize,
    pub peak: usize,
    pub refusals: u64,
}

#[derive(Default)]
struct Tally {
    /// The bytes are as of when it last left the path.
    figures: Figures,
    /// Its outermost step, while it is on the path.
    step: Option<usize>,
}

pub(super) struct Path {
    device: Device,
    total: usize,
    steps: Vec<Step>,
}

struct Step {
    entry: Arc<Entry>,
    /// The part of the total that is not the budget's. `None` if an outer step has the same budget.
    outside: Option<usize>,
    /// The most that the limits up to here let the total be.
    ceiling: usize,
    /// The highest total since it joined the path, not counting what later steps have seen.
    highest: usize,
    /// Whether an entry up to here has closed.
    has_closed: bool,
}

/// It may be taken inside a forest's lock.
pub(super) static PATHS: SpinLock<Vec<Path>> = SpinLock::new(Vec::new());

fn with_path<R>(device: Device, work: impl FnOnce(&mut Path) -> R) -> R {
    let mut paths = PATHS.lock();
    let index = paths.iter().position(|path| path.device == device).unwrap_or_else(|| {
        paths.push(Path { device, total: 0, steps: Vec::new() });
        paths.len() - 1
    });
    work(&mut paths[index])
}

impl SharedBudget {
    pub fn new(limits: Limits, description: String) -> Self {
        let (id, tallies) = (AccountId::for_shared_budget(), SpinLock::new(FxHashMap::default()));
        Self { id, description, limits, tallies }
    }

    pub fn figures_on(&self, device: Device) -> Figures {
        with_path(device, |path| {
            if let Some(step) = self.with_tally(device, |tally| tally.step) {
                path.shorten(step);
            }
            self.with_tally(device, |tally| tally.figures)
        })
    }

    pub(super) fn count_refusal(&self, device: Device) {
        with_path(device, |_| self.with_tally(device, |tally| tally.figures.refusals += 1));
    }

    fn with_tally<R>(&self, device: Device, work: impl FnOnce(&mut Tally) -> R) -> R {
        work(self.tallies.lock().entry(device).or_default())
    }
}

impl Entry {
    /// It covers no more allocations. Those that it has covered count until they are freed.
    pub fn close(self: &Arc<Self>) {
        let mut paths = PATHS.lock();
        self.mark_closed();
        for path in paths.iter_mut() {
            if self.has_copies() {
                path.shorten(0);
            } else if path.has(self) {
                path.shorten(self.depth);
            }
        }
    }

    pub(super) fn admit(self: &Arc<Self>, device: Device, bytes: usize) -> Result<(), Refusal> {
        with_path(device, |path| path.admit(self, bytes))
    }

    /// Charges each budget that has an open entry, once. Returns the chain to give the bytes back
    /// to.
    pub(super) fn take(
        self: &Arc<Self>,
        device: Device,
        bytes: usize,
    ) -> Result<Option<Arc<Self>>, Refusal> {
        with_path(device, |path| {
            path.admit(self, bytes)?;
            let charged = path.steps.last().map(|step| step.entry.clone());
            path.total += if charged.is_some() { bytes } else { 0 };
            Ok(charged)
        })
    }

    pub(super) fn note_peak(self: &Arc<Self>, device: Device) {
        with_path(device, |path| {
            path.move_to(self);
            let highest = &mut path.steps[self.depth].highest;
            *highest = path.total.max(*highest);
        });
    }

    pub(super) fn refund(self: &Arc<Self>, device: Device, bytes: usize) {
        with_path(device, |path| {
            path.move_to(self);
            path.total -= bytes;
        });
    }

    /// The least room on the CPU under a limit that is at least half used.
    pub(super) fn tight_room(self: &Arc<Self>) -> Option<usize> {
        with_path(Device::CPU, |path| {
            path.move_to_open(self);
            let tight =
                path.limits().take(MOST_TIGHT_LIMITS).filter(|&(_, limit, live)| live >= limit / 2);
            tight.map(|(_, limit, live)| limit.saturating_sub(live)).min()
        })
    }
}

impl Path {
    fn admit(&mut self, entry: &Arc<Entry>, requested: usize) -> Result<(), Refusal> {
        self.move_to_open(entry);
        if self.steps.last().is_none_or(|step| requested <= step.ceiling - self.total) {
            return Ok(());
        }
        let device = self.device;
        let exceeded = self.limits().find(|&(_, limit, live)| requested > limit - live);
        Err(exceeded.map_or(Refusal::Exhausted { requested }, |(account, limit, live)| {
            Refusal::OverLimit(OverLimit { requested, limit, live, account, device })
        }))
    }

    /// Each budget that has a limit, with that and its live bytes. Innermost first.
    fn limits(&self) -> impl Iterator<Item = (AccountId, usize, usize)> {
        self.steps.iter().rev().filter_map(|step| {
            let budget = &step.entry.value;
            Some((budget.id, budget.limits.on(self.device)?, self.total - step.outside?))
        })
    }

    fn has(&self, entry: &Arc<Entry>) -> bool {
        self.steps.get(entry.depth).is_some_and(|step| Arc::ptr_eq(&step.entry, entry))
    }

    fn move_to_open(&mut self, entry: &Arc<Entry>) {
        self.move_to(entry);
        if self.steps[entry.depth].has_closed {
            self.shorten(0);
            entry.without_closed().inspect(|open| self.move_to(open));
        }
    }

    fn move_to(&mut self, entry: &Arc<Entry>) {
        let missing: Vec<_> = entry.links().take_while(|link| !self.has(link)).collect();
        self.shorten(entry.depth + 1 - missing.len());
        missing.into_iter().rev().for_each(|entry| self.step_into(entry));
    }

    fn step_into(&mut self, entry: &Arc<Entry>) {
        let (budget, above) = (&entry.value, self.steps.last());
        let outside = budget.with_tally(self.device, |tally| {
            let is_first = *tally.step.get_or_insert(entry.depth) == entry.depth;
            is_first.then(|| self.total - tally.figures.live)
        });
        let own = outside.zip(budget.limits.on(self.device));
        let own = own.map_or(UNLIMITED, |(outside, limit)| outside.saturating_add(limit));
        self.steps.push(Step {
            entry: entry.clone(),
            outside,
            ceiling: above.map_or(own, |above| above.ceiling.min(own)),
            highest: 0,
            has_closed: !entry.is_open() || above.is_some_and(|above| above.has_closed),
        });
    }

    fn shorten(&mut self, length: usize) {
        while let Some(step) = self.steps.pop_if(|step| step.entry.depth >= length) {
            if let Some(outside) = step.outside {
                step.entry.value.with_tally(self.device, |tally| {
                    let peak = step.highest.saturating_sub(outside);
                    tally.figures.live = self.total - outside;
                    tally.figures.peak = tally.figures.peak.max(peak);
                    tally.step = None;
                });
            }
            if let Some(above) = self.steps.last_mut() {
                above.highest = above.highest.max(step.highest);
            }
        }
    }
}
