//! One saved storage, and the steps by which its bytes move out and back.
//!
//! This file alone keeps the rule that makes spilling safe: bytes are copied or freed only while
//! the storage is idle, and the only way out of idleness, [`State::settle`], ends with the bytes in
//! place and the replica forgotten.

use std::cmp::Reverse;
use std::mem;

use super::order::{Listing, Rank, Residency};
use super::refuge::Failed;
use super::replica::Replica;
use super::storage::Storage;

enum Phase<S: Storage> {
    Here,
    /// Here, with a replica that is complete or will be.
    Writing(Replica<S>),
    Out(Replica<S>),
    /// It has memory again, which holds the bytes or will.
    Reading(Replica<S>),
    /// Its last claim has gone, and the storage may have too.
    Gone,
}

/// What a storage has let go of under its lock, to be freed once that is released.
pub(super) struct Spare<S: Storage> {
    block: Option<S::Block>,
    replicas: Vec<Replica<S>>,
}

impl<S: Storage> Spare<S> {
    pub(super) fn new() -> Self {
        Self { block: None, replicas: Vec::new() }
    }

    fn retire(&mut self, mut replica: Replica<S>) {
        _ = replica.finish();
        self.replicas.push(replica);
    }
}

pub(super) struct State<S: Storage> {
    storage: S,
    phase: Phase<S>,
    /// Its size when it was first saved, or last written.
    pub(super) bytes: usize,
    claims: usize,
    /// Threads that are making a tensor of it, which does not count as a user yet.
    pub(super) pins: usize,
    /// The numbers of the claims that have not been used, in rising order, and the highest of all.
    waiting: Vec<u64>,
    latest: u64,
    is_due: bool,
}

impl<S: Storage> State<S> {
    pub(super) fn new(storage: S, is_due: bool) -> Self {
        let (bytes, waiting) = (storage.bytes(), Vec::new());
        Self { storage, phase: Phase::Here, bytes, claims: 0, pins: 0, waiting, latest: 0, is_due }
    }

    pub(super) fn listing(&self) -> Option<Listing> {
        let residency = match self.phase {
            Phase::Here if self.is_due => Residency::Due,
            Phase::Here => Residency::Here,
            Phase::Writing(_) => Residency::Writing,
            Phase::Reading(_) => Residency::Reading,
            Phase::Out(_) => Residency::Out,
            Phase::Gone => return None,
        };
        let rank =
            self.waiting.last().map_or(Rank::Spent(Reverse(self.latest)), |&it| Rank::Waiting(it));
        (self.claims > 0).then_some(Listing { residency, rank, bytes: self.bytes })
    }

    /// It must have settled, and the claim's tensor must count among the users already.
    pub(super) fn add_claim(&mut self, number: u64) {
        self.claims += 1;
        self.waiting.insert(self.waiting.partition_point(|&it| it < number), number);
        self.latest = self.latest.max(number);
    }

    /// Says whether this is the claim's first use.
    pub(super) fn use_claim(&mut self, number: u64) -> bool {
        self.is_due = false;
        self.waiting.binary_search(&number).map(|index| self.waiting.remove(index)).is_ok()
    }

    /// The claim's tensor must still count among the users. Says whether it was the last.
    pub(super) fn remove_claim(&mut self, number: u64, spare: &mut Spare<S>) -> bool {
        if let Ok(index) = self.waiting.binary_search(&number) {
            self.waiting.remove(index);
        }
        self.claims -= 1;
        if self.claims == 0
            && let Phase::Writing(replica) | Phase::Out(replica) | Phase::Reading(replica) =
                mem::replace(&mut self.phase, Phase::Gone)
        {
            spare.retire(replica);
        }
        self.claims == 0
    }

    pub(super) fn has_its_bytes(&self) -> bool {
        matches!(self.phase, Phase::Here | Phase::Writing(_))
    }

    pub(super) fn is_worth_reading_into(&self, room: usize) -> bool {
        self.bytes <= room && matches!(self.phase, Phase::Out(_))
    }

    fn is_idle(&self) -> bool {
        self.claims > 0 && self.pins == 0 && self.storage.has_only(self.claims)
    }

    /// Tells the storage if it is idle, and says whether it is.
    pub(super) fn note_if_idle(&mut self) -> bool {
        let is_idle = self.is_idle();
        if is_idle {
            self.storage.note_idle();
        }
        is_idle
    }

    /// The size of the new replica that it needs in order to move out, if it can move.
    pub(super) fn replica_needed(&self) -> Option<usize> {
        let is_ready = matches!(self.phase, Phase::Here) && self.is_idle();
        is_ready.then(|| self.storage.bytes()).filter(|&bytes| bytes > 0)
    }

    /// Makes sure that it has a replica, or will. Says `false` if it must stay, or is out already.
    pub(super) fn start_writing(
        &mut self,
        new: Option<Replica<S>>,
        spare: &mut Spare<S>,
    ) -> Result<bool, Failed> {
        match new {
            Some(mut replica) if self.replica_needed() == Some(replica.bytes) => {
                (self.bytes, self.is_due) = (replica.bytes, false);
                let address = self.storage.wait_until_unused().map_err(Failed::Copy);
                // SAFETY: it is idle, and each way out of this phase finishes the replica.
                if let Err(error) = address.and_then(|address| unsafe { replica.write(address) }) {
                    spare.retire(replica);
                    return Err(error);
                }
                self.phase = Phase::Writing(replica);
            }
            unused => spare.replicas.extend(unused),
        }
        Ok(matches!(self.phase, Phase::Writing(_) | Phase::Reading(_)) && self.is_idle())
    }

    /// Takes its memory, if it has a replica and is still idle. After an error it stays here.
    pub(super) fn move_out(&mut self, spare: &mut Spare<S>) -> Result<Option<Departure>, Failed> {
        if !self.is_idle() {
            return Ok(None);
        }
        let (replica, departure) = match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Writing(mut replica) => {
                if let Err(error) = replica.finish() {
                    spare.retire(replica);
                    return Err(error);
                }
                (replica, Departure::First)
            }
            // A stream cannot take back what is queued on it.
            Phase::Reading(mut replica) => {
                _ = replica.finish();
                (replica, Departure::Again)
            }
            other => {
                self.phase = other;
                return Ok(None);
            }
        };
        self.put_out(replica, spare);
        Ok(Some(departure))
    }

    /// Its size, if it is out in pinned memory.
    pub(super) fn pinned_bytes(&self) -> Option<usize> {
        matches!(&self.phase, Phase::Out(replica) if replica.is_pinned()).then_some(self.bytes)
    }

    /// Moves it on from pinned memory, if it is still there. After an error it stays.
    pub(super) fn move_on(
        &mut self,
        mut file: Replica<S>,
        spare: &mut Spare<S>,
    ) -> Result<(), Failed> {
        let outcome = match &mut self.phase {
            Phase::Out(replica) => replica.move_to(&mut file),
            _ => Ok(()),
        };
        spare.retire(file);
        outcome
    }

    /// The block, of `bytes`, ends up in `spare` after an error, or if another thread has been
    /// first.
    pub(super) fn start_reading(
        &mut self,
        block: S::Block,
        bytes: usize,
        spare: &mut Spare<S>,
    ) -> Result<(), Failed> {
        match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Out(mut replica) if bytes == self.bytes => {
                let address = self.storage.attach(block);
                // SAFETY: only a written replica is out, the size is the same, and it is still
                // idle.
                if let Err(error) = unsafe { replica.read(address) } {
                    self.put_out(replica, spare);
                    return Err(error);
                }
                self.phase = Phase::Reading(replica);
            }
            other => (self.phase, spare.block) = (other, Some(block)),
        }
        Ok(())
    }

    /// Readies it for use, or says `false` if it needs a block first. Its user may change the bytes
    /// without a trace, as through `.data`, so the replica goes. After an error it stays out.
    pub(super) fn settle(&mut self, spare: &mut Spare<S>) -> Result<bool, Failed> {
        match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Here => {}
            Phase::Writing(replica) => spare.retire(replica),
            Phase::Reading(mut replica) => {
                if let Err(error) = replica.finish() {
                    self.put_out(replica, spare);
                    return Err(error);
                }
                spare.retire(replica);
            }
            other => {
                self.phase = other;
                return Ok(false);
            }
        }
        self.storage.note_use();
        Ok(true)
    }

    fn put_out(&mut self, replica: Replica<S>, spare: &mut Spare<S>) {
        self.phase = Phase::Out(replica);
        // SAFETY: it is idle, and `settle` lets nobody at it until the bytes are back.
        spare.block = Some(unsafe { self.storage.detach() });
    }
}

#[derive(PartialEq)]
pub(super) enum Departure {
    First,
    /// It had been read ahead, and leaves unused.
    Again,
}
