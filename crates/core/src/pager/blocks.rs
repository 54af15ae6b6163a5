//! Makes and frees the pager's own blocks.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::forecast::{Signature, Use};
use super::moves::Backing;
use super::published;
use super::room::Scope;
use super::running;
use super::spares::Spare;
use super::spilling::groups_of;
use super::state::{Locked, PROGRESS, Pager, WATCHER, lock, smallest_block};
use super::table::{Block, Origin, State};
use crate::budget::{Charge, Device, Failure, Payer, Refusal, Reservation};
use crate::os::memory::{self, PAGE};
use crate::os::pages;
use crate::pool;
use crate::thresholds::MOST_BLOCKS;

/// Returns the address of a block that can move, or `None` if the request is not for the pager.
#[inline]
pub fn allocate(payer: Payer<'_>, bytes: usize) -> Result<Option<usize>, Failure> {
    if bytes >= published::SMALLEST.load(Relaxed) || published::IS_OVER.load(Relaxed) {
        return allocate_or_decline(payer, bytes);
    }
    Ok(None)
}

#[inline(never)]
fn allocate_or_decline(payer: Payer<'_>, bytes: usize) -> Result<Option<usize>, Failure> {
    let (groups, limit) = (groups_of(payer, bytes), published::LIMIT.load(Relaxed));
    let is_wanted = !groups.is_empty() || limit > 0 && bytes >= smallest_block(limit);
    if !is_wanted || lock().table.len() >= MOST_BLOCKS {
        if bytes > 0 && (is_wanted || published::IS_OVER.load(Relaxed)) {
            lock().make_room(bytes, Pager::pinned_here).map_err(Failure::NoRoom)?;
        }
        return Ok(None);
    }
    let exhausted = || Failure::Refused(Refusal::Exhausted { requested: bytes });
    let len =
        bytes.checked_next_multiple_of(PAGE).filter(|&it| it < 1 << 56).ok_or_else(exhausted)?;
    let reserve = || payer.pay(|| Reservation::new(payer, Device::CPU, bytes));
    let reservation = (!payer.is_nobody()).then(reserve).transpose()?;

    let mut pager = lock();
    pager.stay_under_auto(&groups, len);
    let Spare { start, missing, .. } = pager.take_pages(len)?.ok_or_else(exhausted)?;
    let mut block = pager.new_block(start..start + len, Origin::Own);
    (block.missing, block.groups) = (missing, groups);
    block.charge = reservation.map(|reservation| reservation.commit(payer));
    block.pins = running::pin((start, block.id)).into();
    pager.forecast.note(&mut block.history, !running::innermost() as Signature, Use::Write, len);
    pager.table.insert(block);
    pager.peak = pager.peak.max(pager.table.sums().counted);
    pager.start_watcher();
    pager.fit_spares();
    pager.report();
    pager.work_ahead();
    drop(pager);
    // SAFETY: the block is ours alone.
    unsafe { pool::poison(start, bytes) };
    Ok(Some(start))
}

impl Locked {
    fn take_pages(&mut self, len: usize) -> Result<Option<Spare>, Failure> {
        if self.room(&Scope::Job).free >= len as isize
            && let Some(spare) = self.spares.take(len)
        {
            return Ok(Some(spare));
        }
        self.make_room(len, Pager::pinned_here).map_err(Failure::NoRoom)?;
        // It may be asleep for longer than the room that is left would last.
        if self.room(&Scope::Job).free < 4 * len as isize {
            WATCHER.ring();
        }
        let start =
            pages::map(len).or_else(|| self.spares.release(usize::MAX).then(|| pages::map(len))?);
        if start.is_none() && memory::mappings_are_limited() {
            return Err(Failure::NoRoom(format!(
                "{} The limit is `ulimit -v` or `ulimit -d`. Paging does not help there, since a tensor on \
                 disk still takes address space.",
                Refusal::Exhausted { requested: len }.describe(""),
            )));
        }
        Ok(start.map(|start| Spare { start, len, missing: len }))
    }

    /// Takes a block out of the table, once it is not moving.
    pub(super) fn remove(&mut self, start: usize) -> Option<Block> {
        self.wait_while(|pager| pager.table.get(start).is_some_and(Block::is_moving));
        let block = self.table.remove(start)?;
        self.forecast.note_next(&block.history, Use::Free);
        PROGRESS.ring();
        Some(block)
    }
}

impl Pager {
    pub(super) fn new_block(&mut self, pages: Range<usize>, origin: Origin) -> Block {
        self.blocks_made += 1;
        Block {
            id: self.blocks_made,
            counted: pages.len(),
            pages,
            origin,
            backing: Backing::Memory,
            state: State::In,
            missing: 0,
            pins: 0,
            history: self.forecast.new_history(),
            is_inherited: false,
            charge: None,
            groups: Vec::new(),
        }
    }
}

/// Frees a block and returns true, or returns false if the pager did not make it. If it had adopted
/// the block, the block's own allocator can now have it back.
///
/// # Safety
/// The block must be freed once, and not used afterwards.
#[inline]
pub unsafe fn free(address: usize) -> bool {
    // SAFETY: passed on from the caller.
    may_have(address) && unsafe { free_if_listed(address) }
}

#[inline]
fn may_have(address: usize) -> bool {
    published::SMALLEST.load(Relaxed) != usize::MAX && !pool::is_small(address)
}

#[inline(never)]
unsafe fn free_if_listed(address: usize) -> bool {
    let (mut pager, start) = (lock(), address.next_multiple_of(PAGE));
    let origin = pager.table.get(start).map(|block| block.origin);
    let is_own = origin == Some(Origin::Own) && start == address;
    if !is_own && origin != Some(Origin::Heap(address)) {
        return false;
    }
    let Some(block) = pager.remove(start) else { return false };
    // SAFETY: the caller gives up the contents, and nothing lists the pages any more.
    unsafe {
        match block.backing {
            Backing::Memory if is_own && !block.is_inherited => {
                pool::poison(start, block.pages.len());
                pager.spares.add(Spare { start, len: block.pages.len(), missing: block.missing });
                pager.start_watcher();
            }
            _ if is_own => _ = memory::release(block.pages.clone()),
            // If it stays a mapping of the file, its extent must never be used again.
            _ if pages::map_zeros_over(&block.pages).is_err() => {
                std::mem::forget(block.backing.clone())
            }
            _ => {}
        }
    }
    pager.work_ahead();
    // Its charge and its extent go without the lock.
    drop(pager);
    is_own
}

/// Runs `work` on a block's charge, under the pager's lock. It gives `work` back if the block is
/// not its own.
pub fn with_charge<R, F: FnOnce(&Charge) -> R>(address: usize, work: F) -> Result<Option<R>, F> {
    let pager = may_have(address).then(lock);
    match pager.as_ref().and_then(|it| it.table.get(address)).filter(|it| it.origin == Origin::Own)
    {
        Some(block) => Ok(block.charge.as_ref().map(work)),
        None => Err(work),
    }
}
