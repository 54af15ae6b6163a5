//! Decides which of one device's saved storages move, and when.
//!
//! Memory is freed only on demand, when a limit is about to refuse. All else only hides the wait:
//! storages are written before their memory is needed, and read before backward asks for them.

use std::cell::Cell;
use std::cmp::Reverse;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{iter, mem};

use rustc_hash::FxHashMap;

use super::book::{Book, Listing, Rank, Shelf};
use super::disk::Disk;
use super::fork::{Guard, lock};
use super::inherited::{Entry, Inherited};
use super::lesson::{Learner, Lesson};
use super::replica::Urgency;
use super::saved::{Block, Departure, State};
use super::storage::Storage;
use crate::budget::{Device, OverLimit};

/// Writing and reading run ahead by up to this share of the limit.
const LEAD: usize = 3;
/// Searches skip what is in use, so they are made for at least this share of the limit at a time.
const BATCH: usize = 64;
/// For about how many uses a rise in memory is remembered: those of a few layers.
const MEMORY: usize = 64;

thread_local! {
    /// Why this thread is allocating, if it is to bring a storage back.
    static RESTORING: Cell<Option<Urgency>> = const { Cell::new(None) };
    /// `DEPARTURES`, when this thread last found nothing to move.
    static DEPARTURES_SEEN: Cell<usize> = const { Cell::new(0) };
}

/// How many storages have moved out, in the whole process.
static DEPARTURES: AtomicUsize = AtomicUsize::new(0);

/// Reading ahead is not worth moving anything else out.
pub(super) fn is_reading_ahead() -> bool {
    RESTORING.get() == Some(Urgency::Ahead)
}

pub(super) struct Policy<S: Storage> {
    pub(super) device: Device,
    disk: Arc<Disk>,
    is_open: AtomicBool,
    /// The arena's bytes on the device, and the most that they have been since the last use.
    live: AtomicUsize,
    high: AtomicUsize,
    moved: AtomicUsize,
    records: Mutex<Records<S>>,
}

struct Records<S: Storage> {
    by_id: FxHashMap<usize, Arc<Saved<S>>>,
    book: Book<Arc<Saved<S>>>,
    learner: Learner,
    /// With the enclosing arena, once this one has closed. It is listed while it has anything to move.
    entry: Option<Entry<Policy<S>>>,
    claims_made: u64,
    /// The most that `live` can be. An enclosing limit may make that less than the arena's own.
    ceiling: usize,
    saved_since_search: usize,
    /// `live` after the last use, and how far it has lately risen from one use to the next.
    level: Option<usize>,
    rise: usize,
}

pub(super) struct Saved<S: Storage> {
    pub(super) policy: Arc<Policy<S>>,
    id: usize,
    /// Its place in the lesson.
    place: usize,
    source: S::Source,
    state: Mutex<State<S>>,
}

/// Lists the storage anew as it unlocks, so the book cannot fall behind.
pub(super) struct Locked<'a, S: Storage> {
    saved: &'a Arc<Saved<S>>,
    state: Guard<'a, State<S>>,
    listed: Option<Listing>,
    /// Fields drop in order, so this is freed once the lock is.
    spare: Option<S::Block>,
}

impl<S: Storage> Policy<S> {
    pub(super) fn new(device: Device, limit: usize, learner: Learner, disk: Arc<Disk>) -> Self {
        let records = Records {
            by_id: FxHashMap::default(),
            book: Book::default(),
            learner,
            entry: None,
            claims_made: 0,
            ceiling: limit,
            saved_since_search: 0,
            level: None,
            rise: 0,
        };
        let (live, high, moved) = Default::default();
        let is_open = AtomicBool::new(true);
        Self { device, disk, is_open, live, high, moved, records: Mutex::new(records) }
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
        let Records { entry, book, .. } = &mut *lock(&self.records);
        entry.insert(heir.entry()).set(self, book.has_any_in_memory());
    }

    pub(super) fn close(&self) -> Option<Lesson> {
        self.is_open.store(false, Relaxed);
        lock(&self.records).learner.finish()
    }

    /// Also returns the number for a new claim.
    pub(super) fn find_or_add(self: &Arc<Self>, id: usize, storage: S) -> (Arc<Saved<S>>, u64) {
        let records = &mut *lock(&self.records);
        let saved = records.by_id.entry(id).or_insert_with(|| {
            let (place, is_due) = records.learner.saved(storage.bytes());
            let (source, state) = (storage.source(), Mutex::new(State::new(storage, is_due)));
            Arc::new(Saved { policy: self.clone(), id, place, source, state })
        });
        records.claims_made += 1;
        (saved.clone(), records.claims_made)
    }

    pub(super) fn forget(&self, saved: &Saved<S>) {
        lock(&self.records).by_id.remove(&saved.id);
    }

    /// Says whether it freed anything. It fails only if that is nothing, and a write failed.
    pub(super) fn make_room(&self, over: &OverLimit) -> Result<bool, String> {
        let room = over.limit.saturating_sub(over.live);
        lock(&self.records).ceiling = self.live.load(Relaxed) + room;
        let wanted = over.requested.saturating_sub(room).max(over.limit / BATCH).max(1);

        // All the writes start before any is waited for.
        let (mut leaving, mut bytes, mut failure) = (Vec::new(), 0, None);
        for saved in self.in_order(&[Shelf::Here, Shelf::Due, Shelf::Writing, Shelf::Reading]) {
            let mut state = saved.lock();
            let is_new = !state.is_writing();
            match state.start_writing(&self.disk, Urgency::Now) {
                Ok(true) => bytes += state.bytes,
                Ok(false) => continue,
                Err(cause) => failure = Some(cause),
            }
            drop(state);
            leaving.push((saved, is_new));
            if bytes >= wanted || failure.is_some() {
                break;
            }
        }
        let mut has_freed = false;
        for (saved, is_new) in &leaving {
            match self.move_out(saved) {
                Ok(has_left) => has_freed |= has_left,
                Err(cause) if *is_new => failure = Some(cause),
                // The disk may have had room made since then. The next search writes it again.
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

    /// Writes behind the forward pass: what the last pass moved, or else enough for the next demands.
    pub(super) fn after_save(&self, bytes: usize) {
        let mut records = lock(&self.records);
        records.level = None;
        records.saved_since_search += bytes;
        if records.saved_since_search < records.ceiling / BATCH {
            return;
        }
        records.saved_since_search = 0;
        let (shelves, wanted): (&[_], _) = if records.learner.is_following() {
            (&[Shelf::Due], usize::MAX)
        } else if self.moved() > 0 {
            let ready = self.room(&records) + records.book.bytes_on(Shelf::Writing);
            (&[Shelf::Here, Shelf::Due], (records.ceiling / LEAD).saturating_sub(ready))
        } else {
            return;
        };
        drop(records);
        self.write_ahead(self.in_order(shelves), wanted);
    }

    /// Reads ahead of the backward pass, into the room that its own allocations will not need.
    pub(super) fn after_use(&self, number: u64, is_first_use: bool) {
        if self.moved() == 0 || !self.is_open() {
            return;
        }
        let current =
            if is_first_use { Rank::Waiting(number) } else { Rank::Spent(Reverse(number)) };
        let mut records = lock(&self.records);
        let rise = records.level.map_or(0, |level| self.high.load(Relaxed).saturating_sub(level));
        records.rise = rise.max(records.rise - records.rise / MEMORY);
        while let Some((_, saved)) = records.book.next_to_return(current) {
            let room = self.room(&records).saturating_sub(records.rise);
            if records.book.bytes_on(Shelf::Reading) >= records.ceiling / LEAD {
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

    /// A write that fails here is tried again on demand, and is reported then.
    fn write_ahead(&self, mut candidates: impl Iterator<Item = Arc<Saved<S>>>, mut wanted: usize) {
        while wanted > 0
            && let Some(saved) = candidates.next()
        {
            let mut state = saved.lock();
            match state.start_writing(&self.disk, Urgency::Ahead) {
                Ok(true) => wanted = wanted.saturating_sub(state.bytes),
                Ok(false) => {}
                Err(_) => return,
            }
        }
    }

    fn move_out(&self, saved: &Arc<Saved<S>>) -> Result<bool, String> {
        let mut state = saved.lock();
        let Some((departure, block)) = state.move_out()? else { return Ok(false) };
        state.spare = Some(block);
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
    fn in_order(&self, shelves: &[Shelf]) -> impl Iterator<Item = Arc<Saved<S>>> {
        let mut after = None;
        iter::from_fn(move || {
            let (rank, saved) = lock(&self.records).book.next_to_leave(shelves, after)?;
            after = Some(rank);
            Some(saved)
        })
    }

    fn room(&self, records: &Records<S>) -> usize {
        records.ceiling.saturating_sub(self.live.load(Relaxed))
    }
}

impl<S: Storage> Saved<S> {
    pub(super) fn lock<'a>(self: &'a Arc<Self>) -> Locked<'a, S> {
        let state = lock(&self.state);
        Locked { saved: self, listed: state.listing(), state, spare: None }
    }

    /// `None` if there is no memory for it.
    pub(super) fn start_reading(self: &Arc<Self>, urgency: Urgency) -> Option<Result<(), String>> {
        let bytes = self.lock().bytes;
        let outer = RESTORING.replace(Some(urgency));
        let block = Block::allocate(self.source, bytes);
        RESTORING.set(outer);
        let (block, mut locked) = (block?, self.lock());
        Some(locked.state.start_reading(block, urgency, &mut locked.spare))
    }
}

impl<S: Storage> Locked<'_, S> {
    /// See [`State::settle`].
    pub(super) fn settle(&mut self) -> Result<bool, String> {
        self.state.settle(&mut self.spare)
    }
}

impl<S: Storage> Deref for Locked<'_, S> {
    type Target = State<S>;

    fn deref(&self) -> &State<S> {
        &self.state
    }
}

impl<S: Storage> DerefMut for Locked<'_, S> {
    fn deref_mut(&mut self) -> &mut State<S> {
        &mut self.state
    }
}

impl<S: Storage> Drop for Locked<'_, S> {
    fn drop(&mut self) {
        let (old, new) = (mem::take(&mut self.listed), self.state.listing());
        if old != new {
            let Records { book, entry, .. } = &mut *lock(&self.saved.policy.records);
            old.inspect(|&old| book.remove(old));
            new.inspect(|&new| book.add(new, self.saved.clone()));
            entry.as_ref().inspect(|it| it.set(&self.saved.policy, book.has_any_in_memory()));
        }
    }
}
