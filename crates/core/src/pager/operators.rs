//! Hears of each operator, and has its blocks in memory and pinned while it runs.
//!
//! These are hints. An operator that is not announced finds its operands all the same, but slower.

use std::ffi::c_char;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::forecast::{Signature, Use};
use super::moves::Backing;
use super::published;
use super::room::Scope;
use super::running;
use super::state::{Locked, PROGRESS, lock};
use super::table::{Block, Origin, State};
use crate::budget::Refusal;
use crate::thresholds::LIST_SHARE;

/// A tensor's storage.
///
/// Mirrors `Operand` in paging.cpp.
#[repr(C)]
pub struct Operand {
    pub address: usize,
    pub bytes: usize,
    pub is_written: bool,
    pub is_in_list: bool,
    /// Whether [`free`](super::free) will be called with its address.
    pub is_freed_here: bool,
}

/// No storage that is smaller is of interest.
#[inline]
pub fn smallest_operand() -> usize {
    published::SMALLEST.load(Relaxed)
}

/// Lets the pager move these storages, if it can. Nothing is about to touch them.
///
/// # Safety
/// They must be alive, and described truly.
pub unsafe fn adopt(operands: &[Operand]) {
    if published::LIMIT.load(Relaxed) == 0 {
        return;
    }
    let mut pager = lock();
    for operand in operands {
        pager.adopt(&(operand.address..operand.address + operand.bytes), operand.is_freed_here);
    }
}

/// An operator starts on this thread.
///
/// # Safety
/// As for [`adopt`], and the name must last until the matching [`leave_operator`].
pub unsafe fn enter_operator(name: *const c_char, operands: &[Operand]) {
    // SAFETY: passed on from the caller.
    unsafe { running::enter(name) };
    if operands.is_empty() {
        return;
    }
    let (mut pager, mut uses) = (lock(), Vec::new());
    pager.watch_operators_if_needed();
    let (mut bytes, mut capacity, mut has_list) = (0, usize::MAX, false);
    for (place, operand) in operands.iter().enumerate() {
        let range = operand.address..operand.address + operand.bytes;
        pager.adopt(&range, operand.is_freed_here);
        for block in
            pager.table.overlapping(&range).filter(|it| !running::has((it.pages.start, it.id)))
        {
            bytes += block.pages.len();
            capacity = capacity.min(pager.room_for(block).capacity);
            has_list |= operand.is_in_list;
            let kind = if operand.is_written { Use::Write } else { Use::Read };
            let signature = (name as usize).wrapping_add(place << 20) as Signature;
            uses.push(((block.pages.start, block.id), signature, kind));
        }
    }
    // One that takes lists, such as an optimizer's, goes through them an item at a time.
    if uses.is_empty() || bytes > capacity / if has_list { LIST_SHARE } else { 1 } {
        return;
    }
    uses.retain(|&(pin, signature, kind)| {
        let is_new = !running::has(pin) && running::pin(pin);
        let pager = &mut *pager;
        pager.table.change(pin.0, |block| {
            if is_new {
                block.pins += 1;
                pager.forecast.note(&mut block.history, signature, kind, block.pages.len());
            }
        });
        is_new
    });
    pager.work_ahead();
    for ((start, _), _, kind) in uses {
        pager.have_in(start, kind);
        if kind == Use::Write {
            pager.make_writable(start);
        }
    }
}

pub fn leave_operator() {
    let pins = running::leave();
    if pins.is_empty() {
        return;
    }
    let mut pager = lock();
    for (start, id) in pins {
        pager.table.change(start, |it| it.pins = it.pins.saturating_sub((it.id == id).into()));
    }
    PROGRESS.ring();
    pager.work_ahead();
}

impl Locked {
    /// It saves the page faults of writing to a mapping, if there is room to spare.
    fn make_writable(&mut self, start: usize) {
        let is_mapped = |block: &&Block| matches!(block.backing, Backing::Extent(_));
        let has_room = |block: &Block| self.room(&Scope::Job).free > block.pages.len() as isize;
        if self.table.get(start).filter(is_mapped).is_some_and(has_room) {
            self.copy_in(start);
        }
    }

    /// If there is no room for it, it stays out, and its pages come as they are touched.
    fn have_in(&mut self, start: usize, purpose: Use) {
        while let Some(block) = self.table.get(start).filter(|block| block.state != State::In) {
            let (lacking, since) = (block.pages.len() - block.counted, Instant::now());
            if block.is_moving() || self.is_forking {
                self.wait_while(|it| {
                    it.is_forking || it.table.get(start).is_some_and(Block::is_moving)
                });
                self.count_wait(since);
                continue;
            }
            // While the job fits, a mapped file is read only as far as it would be without us.
            let has_ample_room =
                self.overflowed_at.is_none() && self.room(&Scope::Job).free > 2 * lacking as isize;
            if block.origin == Origin::Mapping && has_ample_room {
                return;
            }
            let groups: Vec<_> = block.groups.iter().filter(|it| it.is_open()).cloned().collect();
            if let Err(refusal) = self.resume_charge(start) {
                let Refusal::OverLimit(over) = refusal else { return };
                if groups.iter().any(|group| self.relieve_arena(group, &over) == Ok(true)) {
                    continue;
                }
                return;
            }
            self.stay_under_auto(&groups, lacking);
            if lacking > 0 && self.make_room(lacking, |_| 0).is_err() {
                return;
            }
            // The lock may have been let go.
            let since = Instant::now();
            if self.table.get(start).is_some_and(|block| block.state == State::Out)
                && self.resume_charge(start).is_ok()
            {
                self.bring_in(start, purpose);
                self.count_wait(since);
                return;
            }
        }
    }
}
