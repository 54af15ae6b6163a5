//! An arena's `spill` on the CPU, as its accounts see it.

use std::any::Any;
use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::auto;
use super::group::Group;
use super::room::Scope;
use super::running;
use super::state::{Locked, WATCHER, lock, smallest_block};
use crate::budget::{Bytes, Device, Failure, Observer, OverLimit, Payer};
use crate::thresholds::PATIENCE_FOR_THREADS;

pub struct Spilling {
    group: Arc<Group>,
    start: PassStart,
}

/// Where a line's pass began, so that its next can be forecast from it.
#[derive(Clone, Copy, Default)]
pub struct PassStart(Option<u64>);

impl Spilling {
    /// The pager must have been [installed](super::install). Without a `folder`, one is chosen.
    pub fn open(limit: usize, folder: Option<PathBuf>, last: PassStart) -> Self {
        let (group, mut pager) = (Arc::new(Group::new(limit, auto::figure(), folder)), lock());
        pager.groups.push(group.clone());
        pager.publish_limits();
        pager.watch_operators_if_needed();
        Self { group, start: PassStart(Some(pager.forecast.begin_pass(last.0))) }
    }

    pub fn moved(&self) -> usize {
        self.group.moved.load(Relaxed)
    }

    /// Nothing more moves out, except for an enclosing arena. What is out comes back when it is
    /// used.
    pub fn close(&self) -> PassStart {
        let mut pager = lock();
        self.group.is_open.store(false, Relaxed);
        pager.groups.retain(|group| group.is_open());
        pager.watch_operators_if_needed();
        self.start
    }
}

/// Those of the payer's arenas that spill, if any would move a block of this size.
pub(super) fn groups_of(payer: Payer<'_>, bytes: usize) -> Vec<Arc<Group>> {
    let spilling =
        payer.observers().filter_map(|it| (&**it as &dyn Any).downcast_ref::<Spilling>());
    let open = spilling.map(|it| &it.group).filter(|group| group.is_open());
    open.filter(|group| bytes >= smallest_block(group.limit)).cloned().collect()
}

impl Locked {
    /// Takes a step towards room under a limit that has refused. Says `false` if none is left.
    pub(super) fn relieve_arena(
        &mut self,
        group: &Arc<Group>,
        over: &OverLimit,
    ) -> Result<bool, String> {
        let room = over.limit.saturating_sub(over.live);
        group.wanted.store(over.requested, Relaxed);
        group
            .ceiling
            .store(group.live.load(Relaxed).saturating_add(room).min(group.limit), Relaxed);
        let (scope, deadline) =
            (Scope::Arena(group.clone()), Instant::now() + PATIENCE_FOR_THREADS);
        let (moved, live) = (group.moved.load(Relaxed), group.live.load(Relaxed));
        // It may only have waited, so it goes on until something has changed.
        while self.relieve(&scope, over.requested.saturating_sub(room), deadline)? {
            if group.moved.load(Relaxed) > moved || group.live.load(Relaxed) < live {
                self.work_ahead();
                WATCHER.ring();
                return Ok(true);
            }
        }
        group.wanted.store(0, Relaxed);
        // Another thread may have made room since the refusal.
        thread_local!(static SEEN: Cell<usize> = const { Cell::new(0) });
        Ok(moved > 0 && SEEN.replace(moved) != moved)
    }
}

impl Observer for Spilling {
    fn charged(&self, device: Device, bytes: usize) -> Option<u64> {
        (device == Device::CPU).then(|| self.moved_in(0, bytes)).map(|()| 0)
    }

    fn refunded(&self, note: u64, _device: Device, bytes: usize) {
        self.moved_out(note, bytes);
    }

    fn moved_out(&self, _note: u64, bytes: usize) {
        self.group.live.fetch_sub(bytes, Relaxed);
    }

    fn moved_in(&self, _note: u64, bytes: usize) {
        self.group.live.fetch_add(bytes, Relaxed);
        if self.group.wanted.load(Relaxed) == bytes {
            self.group.wanted.store(0, Relaxed);
        }
    }

    fn make_room(&self, over: &OverLimit) -> Result<bool, Failure> {
        if over.device != Device::CPU || over.requested > over.limit || !self.group.is_open() {
            return Ok(false);
        }
        lock().relieve_arena(&self.group, over).map_err(|cause| {
            Failure::NoRoom(format!(
                "The arena is out of memory. It has {} in use on cpu, needs {} more, and could not \
                 spill: {cause} No tensor was lost.",
                Bytes(over.live),
                Bytes(over.requested),
            ))
        })
    }

    fn explain(&self, over: &OverLimit) -> Option<String> {
        let operator = running::outermost_name().unwrap_or_else(|| "a system call".into());
        (over.device == Device::CPU && over.requested <= over.limit).then(|| {
            format!(
                "Spilling has moved out {}. The rest cannot move, because {operator} is using it, or \
                 because it is in tensors under {}.",
                Bytes(self.moved()),
                Bytes(smallest_block(self.group.limit)),
            )
        })
    }
}
