//! The table of what arenas have made. It holds its objects weakly: each leaves as it dies.

use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::leaks::Line;
use torcharena_core::scope::bump;

use super::arena::Arena;
use super::members::List;
use super::membership::{Escapees, Membership};
use super::site::Site;
use super::{current, samples};
use crate::cpython::{self, Gil};

pub struct Birth {
    pub line: Line,
    pub site: Rc<Site>,
    pub pass: u64,
}

#[derive(Default)]
pub struct Record {
    /// Its number among all births. Addresses are reused, and this is not.
    pub serial: u64,
    /// `None` for what an arena adopted but did not make.
    pub birth: Option<Birth>,
    pub stack: Option<Box<[Line]>>,
    /// The list of the arena that it belongs to now, and its place in that.
    membership: Option<Membership>,
    position: u32,
    pub is_handle: bool,
    pub is_adopted: bool,
    pub is_kept: bool,
    /// It has outlived the arena of its birth, and counts in that site's survivors.
    pub is_survivor: bool,
    unpooled_bytes: usize,
}

pub struct Births {
    records: FxHashMap<usize, Record>,
    pub serial: u64,
    handles: usize,
}

// SAFETY: arenas, sites and lines are copied and dropped only under the GIL.
pub static BIRTHS: Gil<Births> = unsafe {
    Gil::with_counts(Births {
        records: FxHashMap::with_hasher(FxBuildHasher),
        serial: 0,
        handles: 0,
    })
};

/// Enters a new object in the current arena, if there is one. Makes no Python object.
/// Says whether `torcharena run` is due to take a census.
///
/// # Safety
/// [`Births::remove`] must be called for `address` before the object is freed.
#[inline]
pub unsafe fn record_birth(py: Python<'_>, address: usize, is_handle: bool) -> bool {
    let Some(arena) = current::arena(py) else { return false };
    let line = cpython::user_line(py, Some(&arena.site.line.file));
    let birth = Some(Birth { line, site: arena.site.clone(), pass: arena.pass });
    let recorder = arena.recorder.as_deref();
    let stack = recorder.filter(|recorder| recorder.stacks).map(|_| cpython::user_stack(py));
    bump(&arena.ledger.born);
    let mut births = BIRTHS.write(py);
    samples::hear_birth(py, births.serial);
    let census_is_due = recorder
        .is_some_and(|it| it.sample(births.records.len()) | samples::is_due(py, births.serial));
    births.handles += usize::from(is_handle);
    births.insert(address, arena, Record { birth, stack, is_handle, ..Record::default() });
    census_is_due
}

impl Births {
    #[inline]
    pub fn get(&self, address: usize) -> Option<&Record> {
        self.records.get(&address)
    }

    pub fn iter(&self) -> impl Iterator<Item = (usize, &Record)> {
        self.records.iter().map(|(address, record)| (*address, record))
    }

    pub fn live_tensors(&self) -> usize {
        self.records.len() - self.handles
    }

    pub fn shrink(&mut self) {
        self.records.shrink_to_fit();
    }

    /// A strong reference to a recorded object, unless it is already dying.
    pub fn object<'py>(&self, py: Python<'py>, address: usize) -> Option<Bound<'py, PyAny>> {
        // SAFETY: a record is removed before its object is freed.
        self.get(address).and_then(|_| unsafe { cpython::revive(py, address) })
    }

    /// Addresses and serials, newest first.
    pub fn members_of(&self, arena: &Arena) -> Vec<(usize, u64)> {
        let with_serial = |address| Some((address, self.get(address)?.serial));
        let mut members: Vec<_> =
            arena.members.addresses().into_iter().filter_map(with_serial).collect();
        members.sort_unstable_by_key(|&(_, serial)| std::cmp::Reverse(serial));
        members
    }

    /// The object with this address and serial, if it is still alive. Addresses are reused.
    pub fn find<'py>(
        &self,
        py: Python<'py>,
        (address, serial): (usize, u64),
    ) -> Option<(Bound<'py, PyAny>, &Record)> {
        let record = self.get(address).filter(|record| record.serial == serial)?;
        Some((self.object(py, address)?, record))
    }

    #[inline(always)]
    pub fn remove(&mut self, address: usize) -> Option<Record> {
        if self.records.is_empty() {
            return None;
        }
        let mut record = self.records.remove(&address)?;
        self.handles -= usize::from(record.is_handle);
        record.stop_surviving();
        if let Some(membership) = &record.membership {
            self.unlist(membership.list(), record.position);
        }
        Some(record)
    }

    /// Removes the record of an object that is being released, and counts that.
    pub fn release(&mut self, address: usize) -> Option<Birth> {
        let record = self.remove(address)?;
        record.membership.inspect(|it| it.with_arena(|arena| bump(&arena.ledger.released)));
        record.birth
    }

    pub fn keep(&mut self, address: usize) {
        let left = self.relocate(address, None, |record| {
            record.is_kept = true;
            record.stop_surviving();
        });
        if let Some(arena) = left.map(|it| it.with_arena(Rc::clone)) {
            bump(&arena.ledger.kept);
            self.note_handed_on(&arena, address);
        }
    }

    /// Moves an object of `arena`, or of an arena inside it, to the one around `arena`.
    pub fn escape(&mut self, arena: &Rc<Arena>, address: usize, unpooled_bytes: usize) {
        let owner = self.get(address).and_then(Record::arena);
        let Some(owner) = owner.filter(|it| it.is_within(arena)) else {
            return;
        };
        let heir = arena.open_parent().map(Membership::Direct);
        self.relocate(address, heir, |record| record.start_surviving(unpooled_bytes));
        bump(&arena.ledger.escaped);
        self.note_handed_on(&owner, address);
    }

    /// Hands all that is left in a closed arena to the enclosing one.
    #[inline]
    pub fn escape_all(
        &mut self,
        py: Python<'_>,
        arena: &Rc<Arena>,
        unpooled_bytes: fn(&Bound<'_, PyAny>) -> usize,
    ) {
        let escapees = arena.members.escapees.take();
        let count = arena.members.direct.borrow().len()
            + escapees.as_ref().map_or(0, |it| it.list.borrow().len());
        if count > 0 {
            arena.ledger.escaped.set(arena.ledger.escaped.get() + count as u64);
            let heir = arena.open_parent();
            let to_move = match &heir {
                Some(heir) => escapees.and_then(|it| it.pass_to(heir)),
                None => escapees,
            };
            let to = heir.map(|heir| Membership::Escaped(Escapees::of(&heir)));
            let last = |list: &List| list.borrow().last().copied();
            while let Some(member) = to_move.as_ref().and_then(|it| last(&it.list)) {
                self.relocate(member, to.clone(), |_| ());
            }
            while let Some(member) = last(&arena.members.direct) {
                let bytes = self.object(py, member).map_or(0, |object| unpooled_bytes(&object));
                self.relocate(member, to.clone(), |record| record.start_surviving(bytes));
            }
        }
        arena.members.direct.take();
    }

    /// # Safety
    /// As for [`record_birth`].
    pub unsafe fn adopt(&mut self, arena: &Rc<Arena>, address: usize, is_handle: bool) {
        arena.has_adopted.set(true);
        if self.get(address).is_none() {
            self.handles += usize::from(is_handle);
            self.insert(address, arena.clone(), Record { is_handle, ..Record::default() });
        }
        self.relocate(address, Some(Membership::Direct(arena.clone())), |record| {
            (record.is_adopted, record.is_kept) = (true, false);
        });
    }

    #[inline(always)]
    fn insert(&mut self, address: usize, arena: Rc<Arena>, mut record: Record) {
        self.serial += 1;
        let membership = Membership::Direct(arena);
        (record.serial, record.position) = (self.serial, membership.enlist(address));
        record.membership = Some(membership);
        self.records.insert(address, record);
    }

    /// Returns the list that the object has left.
    fn relocate(
        &mut self,
        address: usize,
        to: Option<Membership>,
        change: impl FnOnce(&mut Record),
    ) -> Option<Membership> {
        let record = self.records.get_mut(&address)?;
        let (left, position) = (record.membership.take(), record.position);
        left.as_ref().inspect(|left| self.unlist(left.list(), position));
        let record = self.records.get_mut(&address)?;
        record.position = to.as_ref().map_or(0, |to| to.enlist(address));
        (record.membership, record.is_adopted) = (to, false);
        change(record);
        left
    }

    #[inline]
    fn unlist(&mut self, list: &List, position: u32) {
        let mut members = list.borrow_mut();
        members.swap_remove(position as usize);
        if let Some(moved) = members.get(position as usize).and_then(|it| self.records.get_mut(it))
        {
            moved.position = position;
        }
    }

    fn note_handed_on(&self, from: &Rc<Arena>, address: usize) {
        let Some(record) = self.get(address) else { return };
        for arena in from.lineage().take_while(|arena| arena.notes_handed_on) {
            if arena.is_open() && arena.options.needs_handed_on() {
                arena.handed_on.borrow_mut().push((address, record.serial));
            }
        }
    }
}

impl Record {
    /// `unpooled_bytes` is the memory that it alone holds and no account counts.
    fn start_surviving(&mut self, unpooled_bytes: usize) {
        if let Some(Birth { site, .. }) = self.birth.as_ref().filter(|_| !self.is_survivor) {
            (self.is_survivor, self.unpooled_bytes) = (true, unpooled_bytes);
            site.survivors.set(site.survivors.get() + 1);
            site.unpooled_bytes.set(site.unpooled_bytes.get() + unpooled_bytes);
        }
    }

    #[inline]
    fn stop_surviving(&mut self) {
        if let Some(Birth { site, .. }) = self.birth.as_ref().filter(|_| self.is_survivor) {
            site.survivors.set(site.survivors.get() - 1);
            site.unpooled_bytes.set(site.unpooled_bytes.get() - self.unpooled_bytes);
            self.is_survivor = false;
        }
    }

    pub fn arena(&self) -> Option<Rc<Arena>> {
        self.membership.as_ref().map(|it| it.with_arena(Rc::clone))
    }

    pub fn belongs_to(&self, arena: &Rc<Arena>) -> bool {
        self.membership.as_ref().is_some_and(|it| it.with_arena(|own| Rc::ptr_eq(own, arena)))
    }
}
