//! One arena's spilling, as its accounts see it.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use super::claim::Claim;
use super::disk::Disk;
use super::fork::Busy;
use super::inherited::Inherited;
use super::lesson::{Learner, Lessons};
use super::onlookers::without_onlookers;
use super::policy::{self, Policy};
use super::storage::Storage;
use crate::budget::{Bytes, Device, Limits, Observer, OverLimit};

/// Below this, keeping track of a storage costs about as much memory as moving it frees.
const SMALLEST: usize = 1024;

pub(crate) struct Spiller<S: Storage> {
    limits: Limits,
    lessons: Lessons,
    disk: Arc<Disk>,
    /// That of an enclosing arena. It takes over what is still saved when this one closes.
    outer: Option<Arc<Self>>,
    inherited: Arc<Inherited<Policy<S>>>,
    /// By device, for those that have a limit and have been asked for memory.
    policies: [OnceLock<Arc<Policy<S>>>; Device::COUNT],
}

impl<S: Storage> Spiller<S> {
    /// Without a `folder`, one is chosen when it is first needed.
    pub(crate) fn new(
        limits: Limits,
        folder: Option<PathBuf>,
        lessons: Lessons,
        outer: Option<Arc<Self>>,
    ) -> Self {
        Self {
            disk: Arc::new(Disk::new(folder, lessons.disk)),
            policies: [const { OnceLock::new() }; Device::COUNT],
            inherited: Inherited::new(),
            outer,
            limits,
            lessons,
        }
    }

    /// Whether a storage that is charged to this arena is worth a claim.
    pub(crate) fn wants(&self, device: Device, bytes: usize) -> bool {
        bytes >= SMALLEST && self.policy(device).is_some_and(|policy| policy.is_open())
    }

    /// For a saved tensor that counts among the storage's users already, and does until the claim
    /// is dropped. `id` tells the storage from all others that are alive.
    pub(crate) fn claim(&self, device: Device, id: usize, storage: S) -> Option<Claim<S>> {
        Claim::new(self.policy(device)?, id, storage)
    }

    /// The bytes that have moved out, for each device on which any have.
    pub(crate) fn moved(&self) -> impl Iterator<Item = (Device, usize)> {
        self.policies().map(|policy| (policy.device, policy.moved())).filter(|it| it.1 > 0)
    }

    /// For a pass that went well. If the last one spilled too, this is a loop, and another will follow.
    pub(crate) fn keep_files_for_a_loop(&self) {
        if !self.lessons.by_device.is_empty() {
            self.disk.keep_files();
        }
    }

    /// Nothing more moves out, except for an enclosing arena. What is out comes back when it is needed.
    pub(crate) fn close(&self) -> Lessons {
        if let Some(outer) = &self.outer {
            self.inherited.move_to(&outer.inherited);
            self.policies().for_each(|policy| policy.leave_to(&outer.inherited));
        }
        let lesson = |policy: &Arc<Policy<S>>| Some((policy.device, Arc::new(policy.close()?)));
        let by_device = self.policies().filter_map(lesson);
        Lessons { by_device: by_device.collect(), disk: self.disk.close() }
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
        let limit = self.limits.on(device)?;
        let policy = self.policy(device).unwrap_or_else(|| {
            let (_busy, learner) = (Busy::new(), Learner::new(&self.lessons, device, limit));
            let policy = || Arc::new(Policy::new(device, limit, learner, self.disk.clone()));
            self.slot(device).get_or_init(policy)
        });
        policy.charged(bytes);
        Some(0)
    }

    fn refunded(&self, _note: u64, device: Device, bytes: usize) {
        self.policy(device).inspect(|policy| policy.refunded(bytes));
    }

    fn make_room(&self, over: &OverLimit) -> Result<bool, String> {
        if policy::is_reading_ahead() || over.requested > over.limit {
            return Ok(false);
        }
        let search = || {
            let inherited = self.inherited.items().filter(|it| it.device == over.device);
            let policies = inherited.chain(self.policy(over.device).cloned());
            policies.map(|it| it.make_room(over)).find(|it| *it != Ok(false)).unwrap_or(Ok(false))
        };
        without_onlookers(search).map_err(|cause| {
            format!(
                "The arena is out of memory. It has {} in use on {}, needs {} more, and could not \
                 spill: {cause} No tensor was lost.",
                Bytes(over.live),
                over.device,
                Bytes(over.requested),
            )
        })
    }

    fn explain(&self, over: &OverLimit) -> Option<String> {
        if self.limits.on(over.device).is_none() || over.requested > over.limit {
            return None;
        }
        let moved = self.policy(over.device).map_or(0, |policy| policy.moved());
        Some(format!(
            "Spilling has moved out {}. The rest cannot move, because autograd has not saved it, \
             or because a variable, a running operation or a Python storage object holds it too.",
            Bytes(moved),
        ))
    }
}
