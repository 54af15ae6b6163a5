//! Keeps the process under the figure for `auto`, with the blocks of arenas that spill. It never
//! refuses: that figure is only an estimate of what the machine allows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::group::Group;
use super::job::now;
use super::limit::parse_memory;
use super::room::Scope;
use super::state::{Locked, Pager, WATCHER};
use super::watcher::evict;
use crate::thresholds::{FASTEST_GROWTH, FRESH_AUTO, LEAST_AUTO_SHARE};

pub fn figure() -> usize {
    static FIGURE: AtomicUsize = AtomicUsize::new(isize::MAX as usize);
    static DUE: AtomicU64 = AtomicU64::new(0);
    if DUE.load(Relaxed) <= now() {
        _ = parse_memory("auto").map(|bytes| FIGURE.store(bytes, Relaxed));
        DUE.store(now() + FRESH_AUTO.as_nanos() as u64, Relaxed);
    }
    FIGURE.load(Relaxed)
}

impl Pager {
    /// What the rest of the process leaves to the arena.
    pub fn share_of_auto(&self, group: &Group) -> usize {
        let process = self.gauge.fixed + self.table.sums().counted;
        let rest = process.saturating_sub(group.live.load(Relaxed));
        group.auto.saturating_sub(rest).max(group.auto / LEAST_AUTO_SHARE)
    }

    pub fn free_under_auto(&self, group: &Group) -> isize {
        self.share_of_auto(group) as isize - group.live.load(Relaxed) as isize
    }

    /// The least of those of all open arenas.
    pub fn least_free_under_auto(&self) -> isize {
        self.groups.iter().map(|it| self.free_under_auto(it)).min().unwrap_or(isize::MAX)
    }
}

impl Locked {
    /// Moves these arenas' blocks out until there is room for `bytes` more, or none can go.
    pub fn stay_under_auto(&mut self, groups: &[Arc<Group>], bytes: usize) {
        for group in groups {
            let unseen = self.gauge.at.elapsed().as_secs_f64() * FASTEST_GROWTH as f64;
            if (self.free_under_auto(group) as f64) < bytes as f64 + unseen {
                self.measure();
            }
            let is_short = |pager: &Pager| {
                pager.free_under_auto(group) + (pager.table.sums().leaving as isize)
                    < bytes as isize
            };
            while is_short(self) && evict(self, &Scope::Arena(group.clone())) {
                self.watch_operators_if_needed();
                WATCHER.ring();
            }
        }
    }
}
