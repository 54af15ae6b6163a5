//! The thread that keeps a limit against growth that nothing announces: Python, NumPy, other
//! processes, and blocks that come back by page faults, as under a fused optimizer or compiled
//! code.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::group::Group;
use super::guard::Barrier;
use super::moves::Backing;
use super::published;
use super::room::{Scope, margin};
use super::state::{Locked, Pager, WATCHER, WORKERS, lock};
use super::table::{Block, State};
use crate::budget::Bytes;
use crate::os::bell::Bell;
use crate::os::process::spawn_background;
use crate::pool;
use crate::thresholds::{
    FASTEST_GROWTH, IDLE_PAGER, LEAD_SHARE, LONG_RUN, SURVEY_SHARE, WATCH_PERIOD,
};

/// Rings at the end of each round.
pub static ROUNDS: Bell = Bell::new();

impl Pager {
    /// It ends by itself when there is nothing left to watch.
    pub fn start_watcher(&mut self) {
        self.has_watcher = self.has_watcher || spawn_background(c"torcharena-watch", watch);
    }

    fn has_work_for_watcher(&self) -> bool {
        let has_scope = self.job.is_some() || !self.groups.is_empty();
        has_scope || self.is_needed() || self.spares.bytes > 0 || !self.files.is_empty()
    }

    /// Until the fastest growth could fill the room.
    fn pause(&self) -> Duration {
        let is_watched = |scope: &Scope| matches!(scope, Scope::Job) || self.table.sums().out > 0;
        let slack = |scope| self.room(&scope).free.max(0) as usize + self.tolerance(&scope);
        let least = self.scopes().filter(is_watched).map(slack).min().unwrap_or(usize::MAX);
        let under_auto =
            |it: &Arc<Group>| self.free_under_auto(it).max(0) as usize + margin(it.auto);
        let least = self.groups.iter().map(under_auto).fold(least, usize::min);
        let seconds = least.saturating_sub(self.spares.bytes) as f64 / FASTEST_GROWTH as f64;
        Duration::from_secs_f64(seconds.min(1.0)).clamp(*WATCH_PERIOD.start(), *WATCH_PERIOD.end())
    }

    /// How far a scope's room may be overdrawn before the program is stopped.
    fn tolerance(&self, scope: &Scope) -> usize {
        match scope {
            Scope::Job => margin(self.limit().unwrap_or(0)) / 4,
            Scope::Arena(_) => self.room(scope).capacity / 8,
        }
    }

    /// Whether the job is short enough of room for this much growth to matter.
    fn is_tight(&self, growth: usize) -> bool {
        let Some(limit) = self.limit() else { return false };
        let wanted = (self.room(&Scope::Job).capacity / LEAD_SHARE).max(margin(limit));
        growth > self.tolerance(&Scope::Job)
            && (self.overflowed_at.is_some() || self.free_after_promises() < wanted as isize)
    }

    /// An arena's room lacks the `hidden` growth. The job's has it, but as much may come again before
    /// the next round.
    fn is_overdrawn(&self, scope: &Scope, hidden: usize) -> bool {
        self.room(scope).free + (self.claimed + self.tolerance(scope)) as isize <= hidden as isize
    }
}

fn watch() {
    let mut pager = lock();
    let (mut activity, mut paging) = ((pager.forecast.now(), Instant::now()), None);
    while pager.has_work_for_watcher() {
        let rings = WATCHER.rings();
        if let Some((job, _)) =
            pager.job.filter(|it| it.0.limit().is_some() && it.0.is_time_to_sample())
        {
            pager.unlocked(|| job.sample());
        }
        pager.publish_limits();
        if pager.scopes().next().is_some() {
            keep_limits(&mut pager);
            tell_once(&mut pager, &mut paging);
        } else {
            published::MALLOC_ROOM.store(isize::MAX, Relaxed);
            published::IS_OVER.store(false, Relaxed);
        }
        ROUNDS.ring();
        if activity.0 != pager.forecast.now() {
            activity = (pager.forecast.now(), Instant::now());
        } else if activity.1.elapsed() > IDLE_PAGER {
            pager.trim();
        }
        let pause = pager.pause();
        pager.unlocked(|| WATCHER.wait(rings, pause));
    }
    pager.has_watcher = false;
    WORKERS.ring();
}

impl Locked {
    /// Gives back the spare blocks, and closes the files that hold nothing.
    pub fn trim(&mut self) {
        self.spares.release(usize::MAX);
        self.peak = self.table.sums().counted;
        let unused = self.files.take_unused();
        self.unlocked(|| drop(unused));
    }
}

fn keep_limits(pager: &mut Locked) {
    pager.measure();
    pager.fit_spares();
    let (sums, scopes) = (pager.table.sums(), pager.scopes().collect::<Vec<_>>());
    let hidden = pager.gauge.fixed - pager.gauge.surveyed;
    let least = scopes.iter().map(|scope| pager.room(scope).capacity).min().unwrap_or(0);
    let has_grown = hidden > least / SURVEY_SHARE;
    let may_be_faulting = sums.out > 0 && (has_grown || sums.stray > 0);
    if may_be_faulting
        && !pager.is_forking
        && scopes.iter().any(|it| pager.is_overdrawn(it, hidden))
    {
        stop_and_evict(pager, &scopes, hidden);
    } else if has_grown && sums.out > 0 {
        pager.survey();
    }
    if has_grown && pager.is_tight(hidden) && pager.table.sums().stray <= sums.stray {
        // It may be mapped data or holes in the heaps, which would take the tensors' room.
        pager.drop_data_pages_if_due();
        pager.unlocked(pool::trim);
        pager.measure();
        pager.gauge.surveyed = pager.gauge.fixed;
    }
    while pager.free_after_promises() + ((pager.table.sums().leaving + pager.claimed) as isize) < 0
        && evict(pager, &Scope::Job)
    {
        pager.measure();
    }
    let groups = pager.groups.clone();
    pager.stay_under_auto(&groups, 0);
    let is_over = pager.limit().is_some_and(|limit| pager.unmovable() > limit);
    published::IS_OVER.store(is_over, Relaxed);
    pager.note_overflow();
    pager.work_ahead();
}

/// Page faults bring memory in faster than a disk takes it, so the program has to wait.
fn stop_and_evict(pager: &mut Locked, scopes: &[Scope], growth: usize) {
    let (start, out) = (Instant::now(), pager.table.blocks().filter(|it| it.state == State::Out));
    let out: Vec<_> = out.map(|block| block.pages.clone()).collect();
    // SAFETY: no block is freed while we hold the lock, and we hold it until the brake is off.
    let brake = unsafe { Barrier::brake(&out) };
    pager.is_held = true;
    pager.survey();
    if pager.table.sums().stray > 0 {
        for scope in scopes {
            let capacity = pager.room(scope).capacity;
            let wanted = growth.clamp(capacity / SURVEY_SHARE, capacity / LEAD_SHARE) as isize;
            while pager.room(scope).free < wanted && evict(pager, scope) {}
        }
        pager.count_wait(start);
    }
    drop(brake);
    pager.is_held = false;
}

pub(super) fn evict(pager: &mut Locked, scope: &Scope) -> bool {
    // On a full disk, those that have a place in a file can still go.
    let has_failed = pager.has_just_failed();
    let can_go = |it: &Block| !has_failed || !matches!(it.backing, Backing::Memory);
    let victim = pager.victims(scope).map(|it| it.1).find(|it| can_go(it));
    let Some(start) = victim.map(|it| it.pages.start) else { return false };
    if let Scope::Job = scope {
        pager.overflowed_at = Some(pager.forecast.now());
    }
    // After a first failure, it is worth trying one of those.
    pager.move_out(start).is_ok() || !has_failed && pager.has_just_failed()
}

/// `since` is when the job was first seen to page, and how much it had moved by then.
fn tell_once(pager: &mut Locked, since: &mut Option<(Instant, u64)>) {
    let Some((job, _)) = pager.job.filter(|it| it.0.has_paged() && !it.0.has_told.load(SeqCst))
    else {
        return;
    };
    let moved = job.totals.moved_out.load(SeqCst);
    let (start, before) = since.get_or_insert((Instant::now(), moved));
    let is_still_paging = std::mem::replace(before, moved) < moved;
    if start.elapsed() > LONG_RUN && is_still_paging && !job.has_told.swap(true, SeqCst) {
        let text = format!(
            "torcharena: the job needs more than its memory limit of {}, so tensors are moving to \
             disk and back ({} so far). More memory would make it faster.\n",
            Bytes(job.limit().unwrap_or(0)),
            Bytes(moved as usize),
        );
        // `io::stderr` has a lock, which a `fork` could leave taken.
        pager.unlocked(|| _ = rustix::io::write(io::stderr(), text.as_bytes()));
    }
}
