//! One census: walks the live objects, and groups the tensors that are its subject.

use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashSet;
use torcharena_core::budget::{AccountId, Charge};
use torcharena_core::leaks::{self, Sighting, Storage, Via};
use torcharena_torch::graph::next_sequence;
use torcharena_torch::weak_storage::WeakStorage;

use super::describe::describe;
use super::devices::DeviceNames;
use super::paths::Patterns;
use super::piles;
use super::roots::{self, Extent, Start};
use super::walk::{Walk, wait_for_other_walks};
use crate::arenas::{Arena, BIRTHS, Births, Purpose, Record, Site};
use crate::blocks::Unscoped;
use crate::cpython::{CollectorPaused, address, is_a};
use crate::host::{self, Finding, Members, host};
use crate::owners::Handle;
use crate::reach::training;

/// Whose tensors the census is about.
pub enum Subject<'a, 'py> {
    /// What earlier passes at a line left alive. Birth times are passes.
    Site(&'a Site),
    /// What was born in an arena or below it. Birth times are serial numbers.
    Arena { arena: &'a Rc<Arena>, globals: Option<Bound<'py, PyDict>> },
    /// Every tensor, whoever made it. Birth times are serial numbers, where an arena saw them.
    Process,
    /// As `Process`, but only the storage that a shared budget pays for.
    Budget(AccountId),
}

struct Census<'a, 'py> {
    subject: &'a Subject<'a, 'py>,
    /// The addresses of the subject's objects.
    wanted: FxHashSet<usize>,
    /// The addresses of training state.
    state: FxHashSet<usize>,
    /// Converts autograd's sequence numbers to serial numbers, for tensors that Python never saw.
    serials_per_node: f64,
}

/// Searches the whole heap, which is slow, only if the variables do not lead to everything.
pub fn take_fully<'py>(py: Python<'py>, subject: &Subject<'_, 'py>) -> PyResult<Vec<Finding>> {
    let mut piles = Vec::new();
    if let Some(charged) = subject.bytes_to_explain() {
        let findings = take(py, subject, Extent::Variables, None)?;
        let explained: usize = findings.iter().map(|it| it.charged_bytes).sum();
        if explained >= charged && findings.iter().all(|it| it.holder.is_some()) {
            return Ok(findings);
        }
        piles.extend(findings.into_iter().filter(|it| it.members != Members::Tensors));
    }
    Ok([take(py, subject, Extent::Heap, None)?, piles].concat())
}

/// If `storages` is given, the findings list theirs by id, and it keeps those ids from being
/// reused.
pub fn take<'py>(
    py: Python<'py>,
    subject: &Subject<'_, 'py>,
    extent: Extent,
    storages: Option<&mut Vec<WeakStorage>>,
) -> PyResult<Vec<Finding>> {
    wait_for_other_walks(py);
    let _paused = CollectorPaused::new(py);
    // The walk makes Python objects for tensors that had none, and those are not births.
    let _unscoped = Unscoped::enter(py)?;
    let (survivors, serial) = (subject.survivors(&BIRTHS.read(py)), BIRTHS.read(py).serial);
    let mut start = Start::here(py)?;
    if let Subject::Arena { arena, globals } = subject {
        start.spare_names = globals.clone();
        start.is_outermost_first = arena.options.purpose == Purpose::WholeProgram;
    }
    let is_whole_program = start.is_outermost_first;
    let mut walk = roots::walk(py, start, extent, None)?;
    let alive = survivors.into_iter().filter_map(|it| Some(BIRTHS.read(py).find(py, it)?.0));
    let alive: Vec<_> = alive.collect();
    let mut wanted: FxHashSet<_> = alive.iter().map(address).collect();
    roots::add_tensors(&mut walk, alive, |_| None);

    let objects = || walk.nodes.iter().map(|node| &node.object);
    if matches!(subject, Subject::Process) {
        let is_live =
            |it: &&Bound<PyAny>| is_a(it, &host(py).tensor) && !is_a(it, &host(py).released_tensor);
        wanted.extend(objects().filter(is_live).map(address));
    }
    // An earlier census may have made a tensor's object, which then has no birth.
    if matches!(subject, Subject::Budget(_)) || is_whole_program {
        let is_paid_for = |it: &&Bound<PyAny>| {
            host::facts(it).and_then(|it| it.with_charge(|it| subject.pays(it))?).is_some()
        };
        wanted.extend(objects().filter(is_paid_for).map(address));
    }
    if subject.checks_for_leaks() {
        // A tensor stands for its own storage.
        let used: FxHashSet<_> =
            objects().filter_map(|it| Some(host::facts(it)?.storage)).collect();
        let is_left = |it: &&Bound<PyAny>| {
            let bare = host::storage_facts(it).filter(|it| !used.contains(&it.storage));
            bare.and_then(|it| it.with_charge(|it| subject.pays(it))?).is_some()
        };
        wanted.extend(objects().filter(is_left).map(address));
    }
    let owners = objects().filter(|it| training::is_stateful(it)).cloned();
    let census = Census {
        subject,
        wanted,
        state: training::declared_state(py, owners),
        serials_per_node: serial as f64 / next_sequence().max(1) as f64,
    };
    let (mut patterns, mut devices) = (Patterns::default(), DeviceNames::default());
    let (mut sightings, mut weak) = (Vec::new(), Vec::new());
    for (index, node) in walk.nodes.iter().enumerate() {
        let Some(sighting) = census.sighting(&walk, index, &BIRTHS.read(py)) else { continue };
        let (holder, device) = (patterns.of(&walk, sighting.anchor), devices.of(&node.object));
        sightings.push(Sighting { holder, device, ..sighting });
        if storages.is_some() {
            weak.extend(host::facts(&node.object).as_ref().and_then(WeakStorage::of));
        }
    }

    let birth_time =
        |object: &Bound<PyAny>| census.birth_time(BIRTHS.read(py).get(address(object))?);
    let is_subject = |address| census.wanted.contains(&address);
    let groups = leaks::group(&sightings);
    let mut findings =
        describe(&walk, &groups, &mut devices, is_subject, &census.state, birth_time);
    if let Some(storages) = storages {
        *storages = weak;
        findings.iter_mut().zip(groups).for_each(|(it, group)| it.storages = group.claims);
    }
    // The whole heap's piles would be the libraries' own tables.
    if is_whole_program && extent == Extent::Variables {
        findings.extend(piles::find(&walk, &mut patterns));
    }
    Ok(findings)
}

impl Subject<'_, '_> {
    fn checks_for_leaks(&self) -> bool {
        match self {
            Self::Arena { arena, .. } => arena.options.purpose == Purpose::LeakCheck,
            Self::Budget(_) => true,
            Self::Site(_) | Self::Process => false,
        }
    }

    /// `None` if there is no telling how much there is to find.
    fn bytes_to_explain(&self) -> Option<usize> {
        match self {
            // Kernels keep workspaces, and the watch needs only the bulk.
            Self::Site(site) => Some(site.charged_bytes() / 8 * 7),
            Self::Arena { arena, .. } => {
                let account = arena.account();
                Some(account.devices().iter().map(|&device| account.live_on(device)).sum())
            }
            Self::Process | Self::Budget(_) => None,
        }
    }

    /// Addresses and serials.
    fn survivors(&self, births: &Births) -> Vec<(usize, u64)> {
        let handed_on: FxHashSet<_> = match self {
            Self::Arena { arena, .. } => arena.handed_on.borrow().iter().copied().collect(),
            Self::Site(_) | Self::Process | Self::Budget(_) => FxHashSet::default(),
        };
        let is_wanted = |&(address, record): &(usize, &Record)| match (self, &record.birth) {
            (_, None) | (Self::Budget(_), _) => false,
            (Self::Process, _) => true,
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
        births.iter().filter(is_wanted).map(|(address, it)| (address, it.serial)).collect()
    }

    /// `Some` if the bytes are the subject's, with the pass that made them where birth times are
    /// passes.
    fn pays(&self, charge: &Charge) -> Option<Option<u64>> {
        match self {
            Self::Process => Some(None),
            _ if charge.is_kept() => None,
            Self::Site(site) => charge
                .pass()
                .filter(|it| std::ptr::eq(it.leftover, site.leftover))
                .map(|it| Some(it.number)),
            Self::Arena { arena, .. } => charge.is_within(arena.account().id()).then_some(None),
            Self::Budget(account) => charge.is_within(*account).then_some(None),
        }
    }
}

impl Census<'_, '_> {
    fn birth_time(&self, record: &Record) -> Option<u64> {
        match self.subject {
            Subject::Site(site) => {
                record.birth.as_ref().filter(|it| std::ptr::eq(&*it.site, *site)).map(|it| it.pass)
            }
            Subject::Arena { .. } | Subject::Process | Subject::Budget(_) => Some(record.serial),
        }
    }

    /// Its holder and its device are left for the caller, who holds no borrow of `births`.
    fn sighting(&self, walk: &Walk, index: usize, births: &Births) -> Option<Sighting> {
        let node = &walk.nodes[index];
        let (object, anchor) = (&node.object, &walk.nodes[node.anchor].object);
        let is_wanted = self.wanted.contains(&address(object));
        let tensor = host::facts(object);
        // A bare storage shows all that it has.
        let logical_bytes = tensor.as_ref().map_or(usize::MAX, |it| it.logical_bytes());
        let facts = tensor.or_else(|| host::storage_facts(object).filter(|_| is_wanted));
        let (paid, storage) = match facts {
            Some(facts) if is_wanted || node.via.is_some() => {
                let charge = facts.with_charge(|it| (self.subject.pays(it), it.bytes()));
                let (paid, charged) = (charge.map(|it| it.0), charge.map_or(0, |it| it.1));
                // Outside the pool, a storage is the subject's if the tensor that it came with is.
                let is_whole = facts.base.is_none() || matches!(self.subject, Subject::Process);
                let is_ours = paid.map_or(is_wanted && is_whole, |paid| paid.is_some());
                let storage = Storage { id: facts.storage, bytes: facts.storage_bytes, charged };
                (paid.flatten(), is_ours.then_some(storage))
            }
            None if is_wanted => {
                let bytes = object.cast::<Handle>().ok()?.get().with_charge(|it| it.bytes());
                let storage = |bytes| Storage { id: address(object), bytes, charged: bytes };
                (None, bytes.map(storage))
            }
            _ => return None,
        };
        if !is_wanted && paid.is_none() {
            return None;
        }
        let record = births.get(address(object)).filter(|_| is_wanted);
        let birth_time = record.and_then(|it| self.birth_time(it)).or(match self.subject {
            Subject::Site(_) => paid.flatten(),
            Subject::Arena { .. } => {
                node.sequence.map(|it| (it as f64 * self.serials_per_node) as u64)
            }
            Subject::Process | Subject::Budget(_) => None,
        });
        // The watch keeps a buffer and its graph in one group. A report of kinds tells them apart.
        let has_graph = match self.subject {
            Subject::Site(_) => host::facts(anchor).is_some_and(|it| it.node().is_some()),
            Subject::Arena { .. } | Subject::Process | Subject::Budget(_) => {
                node.via == Some(Via::Graph)
            }
        };
        let anchors_record = births.get(address(anchor));
        let anchors_birth = anchors_record.and_then(|record| record.birth.as_ref());
        Some(Sighting {
            anchor: node.anchor,
            holder: 0,
            device: 0,
            anchor_line: anchors_birth.map(|birth| birth.line.clone()),
            is_state: self.state.contains(&address(anchor)) && !has_graph,
            via: node.via,
            line: record.and_then(|record| record.birth.as_ref()).map(|birth| birth.line.clone()),
            birth_time,
            storage,
            logical_bytes,
        })
    }
}
