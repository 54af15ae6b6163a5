//! A saved tensor's share in a storage that may move, and its way back to the bytes.

use std::sync::Arc;

use super::policy::{Policy, Saved};
use super::refuge::Failed;
use super::shared::Urgency;
use super::storage::Storage;

pub enum Unavailable {
    /// The allocation for the bytes failed, as `Storage::allocate` may have noted.
    NoMemory,
    Lost(String),
}

pub struct Claim<S: Storage> {
    saved: Arc<Saved<S>>,
    number: u64,
}

/// Keeps a storage from being idle.
struct Pin<'a, S: Storage>(&'a Arc<Saved<S>>);

impl<S: Storage> Claim<S> {
    pub(super) fn new(policy: &Arc<Policy<S>>, id: usize, storage: S) -> Option<Self> {
        let (saved, number) = policy.find_or_add(id, storage);
        let bytes = {
            let mut state = saved.lock();
            // Whoever saves it again has a tensor of it, so it is here unless its last claim has
            // gone.
            state.settle().ok().filter(|&is_here| is_here)?;
            state.add_claim(number);
            state.bytes
        };
        policy.after_save(bytes);
        Some(Self { saved, number })
    }

    /// Brings the bytes back if they are out. They stay while `work` runs, and after that for as
    /// long as a tensor that it makes of the storage.
    pub fn with_bytes<R>(&self, work: impl FnOnce() -> R) -> Result<R, Unavailable> {
        let (_pin, is_first_use) = loop {
            let mut state = self.saved.lock();
            if state.settle().map_err(lost)? {
                state.pins += 1;
                break (Pin(&self.saved), state.use_claim(self.number));
            }
            drop(state);
            self.saved.start_reading(Urgency::Now).ok_or(Unavailable::NoMemory)?.map_err(lost)?;
        };
        self.saved.policy.after_use(self.number, is_first_use);
        Ok(work())
    }

    /// Notes a use that reached the storage by a tensor which the program still holds.
    pub fn note_use(&self) {
        let mut state = self.saved.lock();
        // It may be out even so, if that tensor has been given other data.
        _ = state.settle();
        let is_first_use = state.use_claim(self.number);
        drop(state);
        self.saved.policy.after_use(self.number, is_first_use);
    }

    /// As [`Self::with_bytes`], but it moves nothing, and what `work` makes may only be read.
    pub fn if_here<R>(&self, work: impl FnOnce() -> R) -> Option<R> {
        let mut state = Some(self.saved.lock()).filter(|state| state.has_its_bytes())?;
        state.pins += 1;
        drop(state);
        let _pin = Pin(&self.saved);
        Some(work())
    }
}

impl<S: Storage> Drop for Claim<S> {
    fn drop(&mut self) {
        let mut state = self.saved.lock();
        if state.remove_claim(self.number) {
            self.saved.policy.forget(&self.saved);
        }
    }
}

impl<S: Storage> Drop for Pin<'_, S> {
    fn drop(&mut self) {
        self.0.lock().pins -= 1;
    }
}

fn lost(cause: Failed) -> Unavailable {
    Unavailable::Lost(format!("spilling could not bring a saved tensor back: {cause}"))
}
