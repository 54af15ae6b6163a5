//! A saved storage as its claims and its policy share it. Memory is taken before its lock, and freed
//! after.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use derive_more::{Deref, DerefMut};

use super::fork::{Guard, lock};
use super::order::Listing;
use super::refuge::{Failed, Refuge};
use super::replica::Replica;
use super::saved::{Departure, Spare, State};
use super::storage::Storage;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Urgency {
    /// The caller is about to wait for it.
    Now,
    /// It should run while the caller computes.
    Ahead,
}

thread_local! {
    /// Why this thread is allocating, if it is to bring a storage back.
    static RESTORING: Cell<Option<Urgency>> = const { Cell::new(None) };
}

/// Reading ahead is not worth moving anything else out.
pub(super) fn is_reading_ahead() -> bool {
    RESTORING.get() == Some(Urgency::Ahead)
}

/// What a storage needs of its policy.
pub(super) trait Keeper<S: Storage>: Sized {
    fn refuge(&self) -> &Arc<Refuge>;

    fn relist(saved: &Arc<Saved<S, Self>>, old: Option<Listing>, new: Option<Listing>);
}

pub(super) struct Saved<S: Storage, K> {
    pub(super) policy: Arc<K>,
    pub(super) id: usize,
    /// Its place in the pass.
    pub(super) place: usize,
    source: S::Source,
    state: Mutex<State<S>>,
}

/// Lists the storage anew as it unlocks, so the order cannot fall behind.
#[derive(Deref, DerefMut)]
pub(super) struct Locked<'a, S: Storage, K: Keeper<S>> {
    saved: &'a Arc<Saved<S, K>>,
    #[deref(forward)]
    #[deref_mut(forward)]
    state: Guard<'a, State<S>>,
    listed: Option<Listing>,
    /// Fields drop in order, so this is freed once the lock is.
    spare: Spare<S>,
}

impl<S: Storage, K: Keeper<S>> Saved<S, K> {
    pub(super) fn new(
        policy: Arc<K>,
        id: usize,
        storage: S,
        (place, is_due): (usize, bool),
    ) -> Self {
        let (source, state) = (storage.source(), Mutex::new(State::new(storage, is_due)));
        Self { policy, id, place, source, state }
    }

    pub(super) fn lock<'a>(self: &'a Arc<Self>) -> Locked<'a, S, K> {
        let state = lock(&self.state);
        Locked { saved: self, listed: state.listing(), state, spare: Spare::new() }
    }

    /// Makes sure that it has a replica, or will. Gives its size and whether the write is new,
    /// unless it must stay or is out already.
    pub(super) fn start_writing(self: &Arc<Self>) -> Result<Option<(usize, bool)>, Failed> {
        let needed = self.lock().replica_needed();
        let new = needed.map(|bytes| Replica::new(self.policy.refuge(), self.source, bytes));
        let (new, mut locked) = (new.transpose()?, self.lock());
        let is_ready = locked.state.start_writing(new, &mut locked.spare)?;
        Ok(is_ready.then_some((locked.bytes, needed.is_some())))
    }

    /// `None` if there is no memory for it.
    pub(super) fn start_reading(self: &Arc<Self>, urgency: Urgency) -> Option<Result<(), Failed>> {
        let bytes = self.lock().bytes;
        let outer = RESTORING.replace(Some(urgency));
        let block = S::allocate(self.source, bytes);
        RESTORING.set(outer);
        let (block, mut locked) = (block?, self.lock());
        Some(locked.state.start_reading(block, bytes, &mut locked.spare))
    }

    /// Moves it from pinned memory to the file, if it is out there. Returns the bytes.
    pub(super) fn move_to_file(self: &Arc<Self>) -> Result<usize, Failed> {
        let Some(bytes) = self.lock().pinned_bytes() else { return Ok(0) };
        let file = Replica::in_file(self.policy.refuge(), self.source, bytes)?;
        let mut locked = self.lock();
        locked.state.move_on(file, &mut locked.spare).map(|()| bytes)
    }
}

/// These pass on to [`State`].
impl<S: Storage, K: Keeper<S>> Locked<'_, S, K> {
    pub(super) fn settle(&mut self) -> Result<bool, Failed> {
        self.state.settle(&mut self.spare)
    }

    pub(super) fn move_out(&mut self) -> Result<Option<Departure>, Failed> {
        self.state.move_out(&mut self.spare)
    }

    pub(super) fn remove_claim(&mut self, number: u64) -> bool {
        self.state.remove_claim(number, &mut self.spare)
    }
}

impl<S: Storage, K: Keeper<S>> Drop for Locked<'_, S, K> {
    fn drop(&mut self) {
        let (old, new) = (self.listed, self.state.listing());
        if old != new {
            K::relist(self.saved, old, new);
        }
    }
}
