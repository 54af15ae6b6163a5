//! The spillers that are open, for a shortage that is the whole process's: a full GPU, or the job's
//! memory limit.

use std::sync::{Arc, Mutex};

use super::fork::lock;
use super::pinned;
use super::spiller::Spiller;
use super::storage::Storage;
use crate::budget::{Device, Failure, Observer};

pub struct Spillers<S: Storage>(Mutex<Vec<Arc<Spiller<S>>>>);

/// What the allocators ask once the payer's own arenas can do no more.
pub trait LastResort: Send + Sync {
    /// As [`Observer::make_room_on_card`].
    fn make_room_on_card(&self, device: Device, bytes: usize) -> Result<bool, Failure>;

    /// Frees pinned memory, and says whether there was any.
    fn unpin(&self, bytes: usize) -> bool;

    /// As [`Observer::explain_full_card`].
    fn explain_full_card(&self, device: Device) -> Option<String>;
}

impl<S: Storage> Spillers<S> {
    pub const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn add(&self, spiller: Arc<Spiller<S>>) {
        lock(&self.0).push(spiller);
    }

    pub fn remove(&self, spiller: &Arc<Spiller<S>>) {
        lock(&self.0).retain(|it| !Arc::ptr_eq(it, spiller));
    }

    fn list(&self) -> Vec<Arc<Spiller<S>>> {
        lock(&self.0).clone()
    }
}

impl<S: Storage> LastResort for Spillers<S> {
    fn make_room_on_card(&self, device: Device, bytes: usize) -> Result<bool, Failure> {
        let mut outcomes = self.list().into_iter().map(|it| it.make_room_on_card(device, bytes));
        outcomes.find(|outcome| *outcome != Ok(false)).unwrap_or(Ok(false))
    }

    fn unpin(&self, bytes: usize) -> bool {
        pinned::empty_cache::<S>() || self.list().iter().any(|it| it.unpin(bytes) == Ok(true))
    }

    fn explain_full_card(&self, device: Device) -> Option<String> {
        let most_moved = |it: &Arc<Spiller<S>>| it.moved().find(|it| it.0 == device).map(|it| it.1);
        self.list().into_iter().max_by_key(most_moved)?.explain_full_card(device)
    }
}
