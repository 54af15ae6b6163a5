//! One census: walks the live objects, and groups the tensors that are its subject.

use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashSet;

use super::paths::Paths;
use super::walk::Walk;
use crate::budget::Charge;
use crate::leaks::{self, Sighting, Storage, Via};
use crate::python::block::Unscoped;
use crate::python::cpython::{CollectorPaused, address};
use crate::python::host::{self, Finding};
use crate::python::owned::Handle;
use crate::python::reach::training;
use crate::python::tracking::{Arena, BIRTHS, Births, Record, Site};
use crate::sys::graph::next_sequence;

/// Whose tensors the census is about.
pub(crate) enum Subject<'a, 'py> {
    /// What earlier passes at a line left alive. Birth times are passes.
    Site(&'a Site),
    /// What was born in an arena or below it. Birth times are serial numbers.
    Arena { arena: &'a Rc<Arena>, globals: Option<Bound<'py, PyDict>> },
}

struct Census<'a, 'py> {
    subject: &'a Subject<'a, 'py>,
    wanted: FxHashSet<usize>,
    /// Converts autograd's sequence numbers to serial numbers, for tensors that Python never saw.
    serials_per_node: f64,
}

pub(crate) fn take<'py>(py: Python<'py>, subject: &Subject<'_, 'py>) -> PyResult<Vec<Finding>> {
    let _paused = CollectorPaused::new(py);
    // The walk makes Python objects for tensors that had none, and those are not births.
    let _unscoped = Unscoped::enter(py)?;
    let (survivors, serial) = (subject.survivors(&BIRTHS.read(py)), BIRTHS.read(py).serial);
    let globals = match subject {
        Subject::Arena { globals, .. } => globals.as_ref(),
        Subject::Site(_) => None,
    };
    let mut walk = Walk::from_variables(py, globals)?;
    // What no variable leads to is a root of its own. Those that can pin others are tried first.
    for must_pin in [true, false] {
        for &survivor in &survivors {
            let Some(object) = BIRTHS.read(py).find(py, survivor).map(|found| found.0) else {
                continue;
            };
            let facts = host::facts(&object);
            let can_pin = facts
                .is_some_and(|it| it.node().is_some() || it.grad.is_some() || it.base.is_some());
            if can_pin == must_pin && walk.add_root(&object) {
                walk.follow_native_references();
            }
        }
    }

    let state = match subject {
        Subject::Site(_) => FxHashSet::default(),
        Subject::Arena { .. } => {
            let objects = walk.nodes.iter().map(|node| &node.object);
            training::declared_state(py, objects.filter(|it| training::is_stateful(it)).cloned())
        }
    };
    let is_alive = |survivor: &(usize, u64)| {
        BIRTHS.read(py).get(survivor.0).is_some_and(|it| it.serial == survivor.1)
    };
    let wanted = survivors.into_iter().filter(is_alive).map(|survivor| survivor.0).collect();
    let census =
        Census { subject, wanted, serials_per_node: serial as f64 / next_sequence().max(1) as f64 };
    let mut paths = Paths::new(&walk);
    let mut sightings = Vec::new();
    for index in 0..walk.nodes.len() {
        let sighting = census.sighting(&walk, index, &state, &BIRTHS.read(py));
        sightings.extend(sighting.map(|it| Sighting { holder: paths.pattern(it.anchor), ..it }));
    }

    let finding = |group: leaks::Group| {
        let (first, last) = (group.birth_times.iter().min(), group.birth_times.iter().max());
        let example = address(&walk.nodes[group.example].object);
        let stack = BIRTHS.read(py).get(example).and_then(|record| record.stack.clone());
        Finding {
            born: group.line.clone().or(group.pinned_line()).as_ref().map(Into::into),
            pinned_born: group.pinned_line().as_ref().map(Into::into),
            stack: stack.iter().flatten().map(Into::into).collect(),
            holder: paths.path(group.example),
            pinned_by: group.via().map(Into::into),
            count: group.count,
            direct_bytes: group.direct_bytes,
            pinned_count: group.pinned_count,
            pinned_bytes: group.pinned_bytes,
            is_state: group.is_state,
            is_bounded: paths.is_bounded(group.example),
            bytes_per_pass: None,
            birth_times: group.birth_times.len(),
            span: first.zip(last).map_or(0, |(first, last)| last - first),
        }
    };
    Ok(leaks::group(&sightings).into_iter().map(finding).collect())
}

impl Subject<'_, '_> {
    /// Addresses and serials, newest first.
    fn survivors(&self, births: &Births) -> Vec<(usize, u64)> {
        let handed_on: FxHashSet<_> = match self {
            Self::Arena { arena, .. } => arena.handed_on.borrow().iter().copied().collect(),
            Self::Site(_) => FxHashSet::default(),
        };
        let is_wanted = |&(address, record): &(usize, &Record)| match (self, &record.birth) {
            (_, None) => false,
            (Self::Site(site), Some(birth)) => {
                record.is_survivor && std::ptr::eq(&*birth.site, *site)
            }
            (Self::Arena { arena, .. }, _) => {
                let is_inside = |own: &Rc<Arena>| own.is_within(arena);
                !record.is_kept
                    && (record.arena().as_ref().is_some_and(is_inside)
                        || handed_on.contains(&(address, record.serial)))
            }
        };
        let mut found: Vec<_> =
            births.iter().filter(is_wanted).map(|(address, it)| (address, it.serial)).collect();
        found.sort_unstable_by_key(|&(_, serial)| std::cmp::Reverse(serial));
        found
    }

    /// `Some` if the bytes are the subject's, with the pass that made them where birth times are passes.
    fn pays(&self, charge: &Charge) -> Option<Option<u64>> {
        match self {
            Self::Site(site) => charge
                .pass()
                .filter(|it| std::ptr::eq(it.leftover, site.leftover))
                .map(|it| Some(it.number)),
            Self::Arena { arena, .. } => charge.is_within(arena.account().id()).then_some(None),
        }
    }
}

impl Census<'_, '_> {
    fn sighting(
        &self,
        walk: &Walk,
        index: usize,
        state: &FxHashSet<usize>,
        births: &Births,
    ) -> Option<Sighting> {
        let node = &walk.nodes[index];
        let (object, anchor) = (&node.object, address(&walk.nodes[node.anchor].object));
        let is_wanted = self.wanted.contains(&address(object));
        let (paid, storage, logical_bytes) = match host::facts(object) {
            Some(facts) if is_wanted || node.via.is_some() => {
                let paid = facts.with_charge(|charge| self.subject.pays(charge));
                // Outside the pool, a storage is the subject's if the tensor that it came with is.
                let is_ours = paid.map_or(is_wanted && facts.base.is_none(), |paid| paid.is_some());
                let storage =
                    is_ours.then_some(Storage { id: facts.storage, bytes: facts.storage_bytes });
                (paid.flatten(), storage, facts.logical_bytes())
            }
            None if is_wanted => {
                let bytes =
                    object.cast::<Handle>().ok()?.get().with_charge(|charge| charge.bytes());
                (None, bytes.map(|bytes| Storage { id: address(object), bytes }), usize::MAX)
            }
            _ => return None,
        };
        if !is_wanted && paid.is_none() {
            return None;
        }
        let record = births.get(address(object)).filter(|_| is_wanted);
        let birth_time = match self.subject {
            Subject::Site(_) => {
                record.and_then(|it| it.birth.as_ref()).map(|birth| birth.pass).or(paid.flatten())
            }
            Subject::Arena { .. } => record
                .map(|it| it.serial)
                .or(node.sequence.map(|it| (it as f64 * self.serials_per_node) as u64)),
        };
        Some(Sighting {
            anchor: node.anchor,
            holder: 0,
            anchor_line: births
                .get(anchor)
                .and_then(|record| record.birth.as_ref())
                .map(|birth| birth.line.clone()),
            is_state: state.contains(&anchor) && node.via != Some(Via::Graph),
            via: node.via,
            line: record.and_then(|record| record.birth.as_ref()).map(|birth| birth.line.clone()),
            birth_time,
            storage,
            logical_bytes,
        })
    }
}
