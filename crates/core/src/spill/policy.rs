//! Decides which of one device's saved storages move, and when.
//!
//! Memory is freed only on demand, when a limit is about to refuse or the GPU is full. All else only
//! hides the wait: storages are written before their memory is needed, and read before
//! backward asks for them.

use std::cell::Cell;
use std::cmp::Reverse;
use std::iter;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::fork::lock;
use super::inherited::{Entry, Inherited};
use super::last_pass::{LastPass, Learner};
use super::order::Residency::{self, Due, Here, Out, Reading, Writing};
use super::order::{EvictionOrder, Listing, Rank};
use super::refuge::{Failed, Refuge};
use super::saved::Departure;
use super::shared::{self, Keeper, Urgency};
use super::storage::Storage;
use crate::budget::{Device, OverLimit};
use crate::thresholds::{FULL_CARD_BATCH, SPILL_BATCH, SPILL_LEAD, USES_REMEMBERED};

thread_local! {
    /// `DEPARTURES`, when this thread last found nothing to move.
    static DEPARTURES_SEEN: Cell<usize> = const { Cell::new(0) };
}

/// How many storages have moved out, in the whole process.
static DEPARTURES: AtomicUsize = AtomicUsize::new(0);

pub(super) type Saved<S> = shared::Saved<S, Policy<S>>;

/// Whose storages they are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Span {
    Arena,
    /// It never closes, so a pass ends when nothing is saved any more.
    Process,
}

pub(super) struct Policy<S: Storage> {
    pub(super) device: Device,
    refuge: Arc<Refuge>,
    span: Span,
    is_open: AtomicBool,
    /// Whether anything has had to move in this pass.
    is_short: AtomicBool,
    /// The arena's bytes on the device, and the most that they have been since the last use.
    live: AtomicUsize,
    high: AtomicUsize,
    moved: AtomicUsize,
    records: Mutex<Records<S>>,
}

struct Records<S: Storage> {
    by_id: FxHashMap<usize, Arc<Saved<S>>>,
    order: EvictionOrder<Arc<Saved<S>>>,
    learner: Learner,
    /// With the enclosing arena, once this one has closed. It is listed while it has anything to
    /// move.
    entry: Option<Entry<Policy<S>>>,
    claims_made: u64,
    /// The most that `live` can be. An enclosing limit or a full GPU may make that less than the
    /// arena's own.
    ceiling: usize,
    saved_since_search: usize,
    /// `live` after the last use, and how far it has lately risen from one use to the next.
    level: Option<usize>,
    rise: usize,
}

impl<S: Storage> Policy<S> {
    pub(super) fn new(device: Device, span: Span, refuge: Arc<Refuge>, learner: Learner) -> Self {
        let records = Records {
            by_id: FxHashMap::default(),
            order: EvictionOrder::default(),
            ceiling: learner.ceiling(),
            learner,
            entry: None,
            claims_made: 0,
            saved_since_search: 0,
            level: None,
            rise: 0,
        };
        let (is_short, live, high, moved) = Default::default();
        let (is_open, records) = (AtomicBool::new(true), Mutex::new(records));
        Self { device, refuge, span, is_open, is_short, live, high, moved, records }
    }

    pub(super) fn set_live(&self, bytes: usize) {
        self.live.store(bytes, Relaxed);
        self.high.fetch_max(bytes, Relaxed);
    }

    pub(super) fn charged(&self, bytes: usize) {
        self.high.fetch_max(self.live.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    pub(super) fn refunded(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }

    pub(super) fn moved(&self) -> usize {
        self.moved.load(Relaxed)
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub(super) fn leave_to(self: &Arc<Self>, heir: &Arc<Inherited<Self>>) {
        let Records { entry, order, .. } = &mut *lock(&self.records);
        entry.insert(heir.entry()).set(self, order.has_any_in_memory());
    }

    pub(super) fn close(&self) -> Option<LastPass> {
        self.is_open.store(false, Relaxed);
        let records = &mut *lock(&self.records);
        records.learner.finish(records.ceiling)
    }

    /// Also returns the number for a new claim.
    pub(super) fn find_or_add(self: &Arc<Self>, id: usize, storage: S) -> (Arc<Saved<S>>, u64) {
        let records = &mut *lock(&self.records);
        let saved = records.by_id.entry(id).or_insert_with(|| {
            let place = records.learner.saved(storage.bytes());
            Arc::new(Saved::new(self.clone(), id, storage, place))
        });
        records.claims_made += 1;
        (saved.clone(), records.claims_made)
    }

    pub(super) fn forget(&self, saved: &Saved<S>) {
        let records = &mut *lock(&self.records);
        records.by_id.remove(&saved.id);
        if self.span == Span::Process && records.by_id.is_empty() {
            records.learner.start_again(records.ceiling);
            self.is_short.store(false, Relaxed);
        }
    }

    pub(super) fn make_room(&self, over: &OverLimit) -> Result<bool, Failed> {
        let room = over.limit.saturating_sub(over.live);
        let wanted = over.requested.saturating_sub(room).max(over.limit / SPILL_BATCH);
        self.shrink(self.live.load(Relaxed) + room, wanted)
    }

    /// What fits a card depends on the gaps between its blocks, so the ceiling leaves some room.
    pub(super) fn make_room_on_card(&self, requested: usize) -> Result<bool, Failed> {
        let live = self.live.load(Relaxed);
        self.shrink(live - live / FULL_CARD_BATCH, requested.max(live / FULL_CARD_BATCH))
    }

    /// Moves what is needed last from pinned memory to the file. Says whether any has gone.
    pub(super) fn make_room_on_host(&self, wanted: usize) -> Result<bool, Failed> {
        let (mut candidates, mut bytes) = (self.in_order(&[Writing, Reading, Out]), 0);
        while bytes < wanted.max(1)
            && self.refuge.pinned.load(Relaxed) > 0
            && let Some(saved) = candidates.next()
        {
            self.move_out(&saved)?;
            bytes += saved.move_to_file()?;
        }
        Ok(bytes > 0)
    }

    /// Says whether it freed anything. It fails only if that is nothing, and a write failed.
    fn shrink(&self, ceiling: usize, wanted: usize) -> Result<bool, Failed> {
        lock(&self.records).ceiling = ceiling;
        if shared::is_reading_ahead() {
            return Ok(false);
        }
        // All the writes start before any is waited for.
        let (mut leaving, mut bytes, mut failure) = (Vec::new(), 0, None);
        let residencies = [Here, Due, Writing, Reading];
        self.note_idle(&residencies, wanted.max(1));
        for saved in self.in_order(&residencies) {
            match saved.start_writing() {
                Ok(Some((size, is_new))) => {
                    bytes += size;
                    leaving.push((saved, is_new));
                }
                Ok(None) => continue,
                Err(cause) => failure = Some(cause),
            }
            if bytes >= wanted || failure.is_some() {
                break;
            }
        }
        let mut has_freed = false;
        for (saved, is_new) in &leaving {
            match self.move_out(saved) {
                Ok(has_left) => has_freed |= has_left,
                Err(cause) if *is_new => failure = Some(cause),
                // The next search writes it again.
                Err(_) => {}
            }
        }
        match failure {
            Some(cause) if !has_freed => Err(cause),
            // If another thread took one meanwhile, the next search will skip it.
            _ if !leaving.is_empty() => Ok(true),
            // Another thread may have made room since the refusal.
            _ => {
                let departures = DEPARTURES.load(Relaxed);
                Ok(self.moved() > 0 && DEPARTURES_SEEN.replace(departures) != departures)
            }
        }
    }

    /// Writes behind the forward pass: what the last pass moved, or else enough for the next
    /// demands.
    pub(super) fn after_save(&self, bytes: usize) {
        let mut records = lock(&self.records);
        records.level = None;
        records.saved_since_search += bytes;
        if records.saved_since_search < records.ceiling / SPILL_BATCH {
            return;
        }
        records.saved_since_search = 0;
        let (residencies, mut wanted): (&[_], _) = if records.learner.is_following() {
            (&[Due], usize::MAX)
        } else if self.is_short.load(Relaxed) {
            let ready = self.room(&records) + records.order.bytes_in(Writing);
            (&[Here, Due], (records.ceiling / SPILL_LEAD).saturating_sub(ready))
        } else {
            return;
        };
        drop(records);
        self.note_idle(residencies, wanted);
        let mut candidates = self.in_order(residencies);
        while wanted > 0
            && let Some(saved) = candidates.next()
        {
            match saved.start_writing() {
                Ok(started) => wanted = wanted.saturating_sub(started.map_or(0, |it| it.0)),
                // It is tried again on demand, and is reported then.
                Err(_) => return,
            }
        }
    }

    /// Reads ahead of the backward pass, into the room that its own allocations will not need.
    pub(super) fn after_use(&self, number: u64, is_first_use: bool) {
        if !self.is_short.load(Relaxed) || !self.is_open() {
            return;
        }
        let current =
            if is_first_use { Rank::Waiting(number) } else { Rank::Spent(Reverse(number)) };
        let mut records = lock(&self.records);
        let rise = records.level.map_or(0, |level| self.high.load(Relaxed).saturating_sub(level));
        records.rise = rise.max(records.rise - records.rise / USES_REMEMBERED);
        while let Some(saved) = records.order.next_to_return(current) {
            let room = self.room(&records).saturating_sub(records.rise);
            if records.order.bytes_in(Reading) >= records.ceiling / SPILL_LEAD {
                break;
            }
            drop(records);
            let is_wanted = saved.lock().is_worth_reading_into(room);
            let has_started = is_wanted && saved.start_reading(Urgency::Ahead) == Some(Ok(()));
            records = lock(&self.records);
            if !has_started {
                break;
            }
        }
        let live = self.live.load(Relaxed);
        records.level = Some(live);
        self.high.store(live, Relaxed);
    }

    /// A write from a GPU needs a wait for the device since its storage was found idle. Finding all
    /// of a batch first lets one wait serve them, so that their copies still overlap computation.
    fn note_idle(&self, residencies: &[Residency], mut wanted: usize) {
        let mut candidates = self.in_order(residencies);
        while wanted > 0
            && let Some(saved) = candidates.next()
        {
            let mut state = saved.lock();
            if state.note_if_idle() {
                wanted = wanted.saturating_sub(state.bytes);
            }
        }
    }

    fn move_out(&self, saved: &Arc<Saved<S>>) -> Result<bool, Failed> {
        let mut state = saved.lock();
        let Some(departure) = state.move_out()? else { return Ok(false) };
        self.is_short.store(true, Relaxed);
        let mut records = lock(&self.records);
        // Or the room that this makes would hide how far the program's own needs rose.
        records.level = records.level.map(|level| level.saturating_sub(state.bytes));
        if departure == Departure::First {
            self.moved.fetch_add(state.bytes, Relaxed);
            records.learner.moved(saved.place);
        }
        drop(records);
        drop(state);
        DEPARTURES.fetch_add(1, Relaxed);
        Ok(true)
    }

    /// Holds no lock between items.
    fn in_order(&self, residencies: &[Residency]) -> impl Iterator<Item = Arc<Saved<S>>> {
        let mut after = Unbounded;
        iter::from_fn(move || {
            let (rank, saved) = lock(&self.records).order.next_to_leave(residencies, after)?;
            after = Excluded(rank);
            Some(saved)
        })
    }

    fn room(&self, records: &Records<S>) -> usize {
        records.ceiling.saturating_sub(self.live.load(Relaxed))
    }
}

impl<S: Storage> Keeper<S> for Policy<S> {
    fn refuge(&self) -> &Arc<Refuge> {
        &self.refuge
    }

    fn relist(saved: &Arc<Saved<S>>, old: Option<Listing>, new: Option<Listing>) {
        let Records { order, entry, .. } = &mut *lock(&saved.policy.records);
        old.inspect(|&old| order.remove(old));
        new.inspect(|&new| order.add(new, saved.clone()));
        entry.as_ref().inspect(|entry| entry.set(&saved.policy, order.has_any_in_memory()));
    }
}
