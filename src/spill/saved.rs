//! One saved storage, and the steps by which its bytes move out and back.
//!
//! This file alone keeps the rule that makes spilling safe: bytes are copied or freed only while the
//! storage is idle, and the only way out of idleness, [`State::settle`], ends with the bytes in
//! place and the replica forgotten.

use std::cmp::Reverse;
use std::mem;

use super::book::{Listing, Rank, Shelf};
use super::disk::Disk;
use super::replica::{Replica, Urgency};
use super::storage::Storage;

enum Phase {
    Here,
    /// Here, with a replica that is complete or will be.
    Writing(Box<dyn Replica>),
    Out(Box<dyn Replica>),
    /// It has memory again, which holds the bytes or will.
    Reading(Box<dyn Replica>),
    /// Its last claim has gone, and the storage may have too.
    Gone,
}

pub(super) struct State<S> {
    storage: S,
    phase: Phase,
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
        let shelf = match self.phase {
            Phase::Here if self.is_due => Shelf::Due,
            Phase::Here => Shelf::Here,
            Phase::Writing(_) => Shelf::Writing,
            Phase::Reading(_) => Shelf::Reading,
            Phase::Out(_) => Shelf::Out,
            Phase::Gone => return None,
        };
        let rank =
            self.waiting.last().map_or(Rank::Spent(Reverse(self.latest)), |&it| Rank::Waiting(it));
        (self.claims > 0).then_some(Listing { shelf, rank, bytes: self.bytes })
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
    pub(super) fn remove_claim(&mut self, number: u64) -> bool {
        if let Ok(index) = self.waiting.binary_search(&number) {
            self.waiting.remove(index);
        }
        self.claims -= 1;
        if self.claims == 0 {
            self.phase = Phase::Gone;
        }
        self.claims == 0
    }

    pub(super) fn has_its_bytes(&self) -> bool {
        matches!(self.phase, Phase::Here | Phase::Writing(_))
    }

    pub(super) fn is_writing(&self) -> bool {
        matches!(self.phase, Phase::Writing(_))
    }

    pub(super) fn is_worth_reading_into(&self, room: usize) -> bool {
        self.bytes <= room && matches!(&self.phase, Phase::Out(it) if it.is_worth_reading_ahead())
    }

    fn is_out(&self) -> bool {
        matches!(self.phase, Phase::Out(_))
    }

    fn is_idle(&self) -> bool {
        self.claims > 0 && self.pins == 0 && self.storage.has_only(self.claims)
    }

    /// Makes sure that it has a replica, or will. Says `false` if it must stay, or is out already.
    pub(super) fn start_writing(&mut self, disk: &Disk, urgency: Urgency) -> Result<bool, String> {
        if self.is_out() || !self.is_idle() || self.storage.bytes() == 0 {
            return Ok(false);
        }
        if let Phase::Here = self.phase {
            (self.bytes, self.is_due) = (self.storage.bytes(), false);
            // SAFETY: it is idle, and each way out of this phase settles the replica.
            self.phase = Phase::Writing(unsafe { self.storage.write(disk, urgency) }?);
        }
        Ok(true)
    }

    /// Takes its memory, if it has a replica and is still idle. After an error it stays here.
    pub(super) fn move_out(&mut self) -> Result<Option<(Departure, S::Block)>, String> {
        if !self.is_idle() {
            return Ok(None);
        }
        let (replica, departure) = match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Writing(mut replica) => {
                replica.finish().map(|()| (replica, Departure::First))?
            }
            Phase::Reading(mut replica) => {
                replica.cancel();
                (replica, Departure::Again)
            }
            other => {
                self.phase = other;
                return Ok(None);
            }
        };
        Ok(Some((departure, self.put_out(replica))))
    }

    /// The block ends up in `spare` after an error, or if another thread has been first.
    pub(super) fn start_reading(
        &mut self,
        block: Block<S>,
        urgency: Urgency,
        spare: &mut Option<S::Block>,
    ) -> Result<(), String> {
        match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Out(mut replica) if block.bytes == self.bytes => {
                let address = self.storage.attach(block.memory);
                // SAFETY: only a written replica is out, the size is the same, and it is still idle.
                if let Err(error) = unsafe { replica.read(address, urgency) } {
                    *spare = Some(self.put_out(replica));
                    return Err(error);
                }
                self.phase = Phase::Reading(replica);
            }
            other => (self.phase, *spare) = (other, Some(block.memory)),
        }
        Ok(())
    }

    /// Readies it for use, or says `false` if it needs a block first. Its user may change the bytes
    /// without a trace, as through `.data`, so the replica goes. After an error it stays out, and
    /// its block is in `spare`.
    pub(super) fn settle(&mut self, spare: &mut Option<S::Block>) -> Result<bool, String> {
        match mem::replace(&mut self.phase, Phase::Here) {
            Phase::Here | Phase::Writing(_) => {}
            Phase::Reading(mut replica) => {
                if let Err(error) = replica.finish() {
                    *spare = Some(self.put_out(replica));
                    return Err(error);
                }
            }
            other => {
                self.phase = other;
                return Ok(false);
            }
        }
        self.storage.note_use();
        Ok(true)
    }

    fn put_out(&mut self, replica: Box<dyn Replica>) -> S::Block {
        self.phase = Phase::Out(replica);
        // SAFETY: it is idle, and `settle` lets nobody at it until the bytes are back.
        unsafe { self.storage.detach() }
    }
}

#[derive(PartialEq)]
pub(super) enum Departure {
    First,
    /// It had been read ahead, and leaves unused.
    Again,
}

pub(super) struct Block<S: Storage> {
    memory: S::Block,
    bytes: usize,
}

impl<S: Storage> Block<S> {
    pub(super) fn allocate(source: S::Source, bytes: usize) -> Option<Self> {
        Some(Self { memory: S::allocate(source, bytes)?, bytes })
    }
}
