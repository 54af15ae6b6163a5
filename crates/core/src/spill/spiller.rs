//! One arena's spilling, as its accounts see it, or that of a process with a memory limit.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::census_guard::without_onlookers;
use super::claim::Claim;
use super::fork::Busy;
use super::inherited::Inherited;
use super::last_pass::{LastPasses, Learner};
use super::pinned;
use super::policy::{Policy, Span};
use super::refuge::{Failed, Refuge};
use super::storage::Storage;
use crate::budget::{Bytes, Device, Failure, Limits, Observer, OverLimit};
use crate::thresholds::SMALLEST_SPILLED;

pub struct Spiller<S: Storage> {
    span: Span,
    is_open: AtomicBool,
    limits: Limits,
    refuge: Arc<Refuge>,
    lessons: LastPasses,
    /// That of an enclosing arena. It takes over what is still saved when this one closes.
    outer: Option<Arc<Self>>,
    inherited: Arc<Inherited<Policy<S>>>,
    /// By device, for the GPUs that have been asked for memory.
    policies: [OnceLock<Arc<Policy<S>>>; Device::COUNT],
}

impl<S: Storage> Spiller<S> {
    /// Without a `folder`, one is chosen for what pinned memory has no room for.
    pub fn new(
        limits: Limits,
        folder: Option<PathBuf>,
        lessons: LastPasses,
        outer: Option<Arc<Self>>,
    ) -> Self {
        Self {
            span: Span::Arena,
            is_open: true.into(),
            policies: [const { OnceLock::new() }; Device::COUNT],
            inherited: Inherited::new(),
            refuge: Arc::new(Refuge { folder, ..Refuge::default() }),
            outer,
            limits,
            lessons,
        }
    }

    /// It observes no account, so it must be told of [each level](Self::note_level).
    pub fn for_process() -> Self {
        Self {
            span: Span::Process,
            ..Self::new(Limits::default(), None, LastPasses::default(), None)
        }
    }

    /// All that torch has in use on a GPU. It takes no lock.
    pub fn note_level(&self, device: Device, bytes: usize) {
        self.policy(device).inspect(|policy| policy.set_live(bytes));
    }

    /// Whether a storage of this arena's is worth a claim.
    pub fn wants(&self, device: Device, bytes: usize) -> bool {
        bytes >= SMALLEST_SPILLED && self.start_policy(device).is_some_and(|it| it.is_open())
    }

    /// For a saved tensor that counts among the storage's users already, and does until the claim
    /// is dropped. `id` tells the storage from all others that are alive.
    pub fn claim(&self, device: Device, id: usize, storage: S) -> Option<Claim<S>> {
        Claim::new(self.policy(device)?, id, storage)
    }

    /// The bytes that have moved out, for each device on which any have.
    pub fn moved(&self) -> impl Iterator<Item = (Device, usize)> {
        self.policies().map(|policy| (policy.device, policy.moved())).filter(|it| it.1 > 0)
    }

    /// Nothing more moves out, except for an enclosing arena. What is out comes back when it is
    /// needed.
    pub fn close(&self) -> LastPasses {
        if let Some(outer) = &self.outer {
            self.inherited.move_to(&outer.inherited);
            self.policies().for_each(|policy| policy.leave_to(&outer.inherited));
        }
        self.is_open.store(false, Relaxed);
        let close = |policy: &Arc<Policy<S>>| Some((policy.device, Arc::new(policy.close()?)));
        LastPasses { by_device: self.policies().filter_map(close).collect() }
    }

    /// Moves pinned memory on to the file, and says whether there was any.
    pub(super) fn unpin(&self, bytes: usize) -> Result<bool, Failure> {
        let has_freed = self.search(Device::CPU, bytes, |it| it.make_room_on_host(bytes))?;
        has_freed.then(pinned::empty_cache::<S>);
        Ok(has_freed)
    }

    /// The CPU's blocks are the pager's to move.
    fn start_policy(&self, device: Device) -> Option<&Arc<Policy<S>>> {
        self.policy(device).or_else(|| {
            (device != Device::CPU && self.is_open.load(Relaxed)).then(|| {
                let (_busy, limit) = (Busy::new(), self.limits.on(device).unwrap_or(usize::MAX));
                let learner = Learner::new(&self.lessons, device, limit);
                let policy =
                    || Arc::new(Policy::new(device, self.span, self.refuge.clone(), learner));
                self.slot(device).get_or_init(policy)
            })
        })
    }

    /// Asks each of a GPU's policies in turn, or for the CPU those of all, the oldest first.
    fn search(
        &self,
        device: Device,
        requested: usize,
        make_room: impl Fn(&Policy<S>) -> Result<bool, Failed>,
    ) -> Result<bool, Failure> {
        let search = || {
            let policies = self.inherited.items().chain(self.policies().cloned());
            let policies = policies.filter(|it| device == Device::CPU || it.device == device);
            policies.map(|it| make_room(&it)).find(|it| *it != Ok(false)).unwrap_or(Ok(false))
        };
        let outcome = if device == Device::CPU { search() } else { without_onlookers(search) };
        outcome.map_err(|failed| {
            let text = format!(
                "needs {} more on {device}, and could not spill: {failed} No tensor was lost.",
                Bytes(requested),
            );
            match failed {
                Failed::Copy(_) => Failure::Broken(format!("The program {text}")),
                Failed::Host(_) => {
                    Failure::NoRoom(format!("The program is out of memory. It {text}"))
                }
            }
        })
    }

    fn policy(&self, device: Device) -> Option<&Arc<Policy<S>>> {
        self.slot(device).get()
    }

    fn policies(&self) -> impl Iterator<Item = &Arc<Policy<S>>> {
        self.policies.iter().filter_map(OnceLock::get)
    }

    fn slot(&self, device: Device) -> &OnceLock<Arc<Policy<S>>> {
        &self.policies[device.cuda_index().map_or(0, |index| index + 1)]
    }
}

impl<S: Storage> Observer for Spiller<S> {
    fn charged(&self, device: Device, bytes: usize) -> Option<u64> {
        self.start_policy(device)?.charged(bytes);
        Some(0)
    }

    fn refunded(&self, _note: u64, device: Device, bytes: usize) {
        self.policy(device).inspect(|policy| policy.refunded(bytes));
    }

    fn make_room(&self, over: &OverLimit) -> Result<bool, Failure> {
        let OverLimit { device, requested, limit, live, .. } = *over;
        if requested > limit {
            return Ok(false);
        }
        if device != Device::CPU {
            return self.search(device, requested, |policy| policy.make_room(over));
        }
        self.unpin((live + requested).saturating_sub(limit))
    }

    fn make_room_on_card(&self, device: Device, bytes: usize) -> Result<bool, Failure> {
        self.search(device, bytes, |policy| policy.make_room_on_card(bytes))
    }

    fn explain(&self, over: &OverLimit) -> Option<String> {
        self.explain_full_card(over.device).filter(|_| over.requested <= over.limit)
    }

    fn explain_full_card(&self, device: Device) -> Option<String> {
        let moved = self.policy(device).map_or(0, |policy| policy.moved());
        (device != Device::CPU).then(|| {
            format!(
                "Spilling has moved out {}. The rest cannot move, because autograd has not saved \
                 it, or because a variable, a running operation or a Python storage object holds it \
                 too.",
                Bytes(moved),
            )
        })
    }
}
