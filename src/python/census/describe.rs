//! Says of each group what a verdict and a remedy need: its holder, its container and its graph.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxHashMap, FxHashSet};

use super::collection;
use super::devices::DeviceNames;
use super::paths::path;
use super::walk::Walk;
use crate::leaks::{Group, LEAK_PASSES, Via};
use crate::python::cpython::{address, class_name};
use crate::python::host::{self, Finding};
use crate::python::tracking::{BIRTHS, Record};

/// The autograd graph that one anchor holds.
#[derive(Default)]
struct Graph {
    nodes: usize,
    starts_at_a_gradient: bool,
    /// The leaves that it uses, once for each use.
    uses: Vec<usize>,
}

pub(super) fn describe<'py>(
    walk: &Walk<'py>,
    groups: &[Group],
    devices: &mut DeviceNames,
    is_subject: impl Fn(usize) -> bool,
    state: &FxHashSet<usize>,
    birth_time: impl Fn(&Bound<'py, PyAny>) -> Option<u64>,
) -> Vec<Finding> {
    let graphs = graphs_by_anchor(walk);
    let named = walk.nodes.iter().filter(|node| node.via.is_none());
    let named: FxHashMap<_, _> =
        named.filter_map(|it| Some((host::facts(&it.object)?.id, &it.object))).collect();
    let mut unmeasured = FxHashMap::<_, usize>::default();
    for node in walk.nodes.iter().filter(|it| is_subject(address(&it.object))) {
        if host::facts(&node.object).is_some_and(|it| it.storage == 0) {
            *unmeasured.entry(node.anchor).or_default() += 1;
        }
    }
    // An anchor's nodes count once: in its largest group on its own device.
    let mut counted = FxHashSet::default();

    let finding = |group: &Group| {
        let example = &walk.nodes[group.example];
        let (facts, births) = (host::facts(&example.object), &group.birth_times);
        let own_graphs = || group.anchors.iter().filter_map(|it| Some((*it, graphs.get(it)?)));
        let is_here = devices.of(&example.object) == group.device && !group.is_state;
        let graph_nodes = own_graphs()
            .filter(|(it, _)| is_here && counted.insert(*it))
            .map(|it| it.1.nodes)
            .sum();
        let mut uses = FxHashMap::<usize, usize>::default();
        own_graphs().flat_map(|it| &it.1.uses).for_each(|&it| *uses.entry(it).or_default() += 1);
        let first_birth = births.iter().copied().min();
        // A leaf that is made afresh for each use is an input.
        let is_weight = |leaf: &&Bound<'py, PyAny>| {
            state.contains(&address(leaf)) || birth_time(leaf) < first_birth
        };
        let weights = uses.keys().filter_map(|it| named.get(it).copied()).filter(is_weight).count();

        let born = |anchor: usize| birth_time(&walk.nodes[anchor].object);
        let collection = collection::find(walk, group.anchors.iter().copied(), &is_subject, born);
        let parent = Some(example.parent).filter(|&parent| parent != group.example);
        let top = walk.ancestry(group.example).last().unwrap_or(group.example);
        let (root, value) = (walk.roots.get(&top), &walk.nodes[top].object);
        let lasts = host::native(value).is_none() && !value.is_instance_of::<PyTuple>();
        let (stack, is_excused) = match BIRTHS.read(walk.py).get(address(&example.object)) {
            Some(record) => (record.stack.clone(), is_excused(record)),
            None => (None, false),
        };
        Finding {
            device: devices.name(group.device),
            born: group.line.clone().or(group.pinned_line()).as_ref().map(Into::into),
            pinned_born: group.pinned_line().as_ref().map(Into::into),
            stack: stack.iter().flatten().map(Into::into).collect(),
            count: group.anchors.len(),
            direct_bytes: group.direct_bytes,
            pinned_by: group.via().map(Into::into),
            pinned_count: group.pinned_count,
            pinned_bytes: group.pinned_bytes,
            charged_bytes: group.charged_bytes,
            graph_nodes,
            unmeasured: group.anchors.iter().filter_map(|it| unmeasured.remove(it)).sum(),
            storages: Vec::new(),
            holder: path(walk, group.example),
            pattern: group.holder,
            root_code: root.and_then(|root| root.code),
            root_variable: (root.filter(|root| lasts && root.code.is_some()))
                .map(|root| (root.name.clone(), address(value), value.get_type_ptr() as usize)),
            collection: collection.as_ref().and_then(|it| path(walk, it.node)),
            owner: (collection.as_ref().map(|it| it.node).or(parent))
                .map(|owner| address(&walk.nodes[owner].object)),
            slots: collection.as_ref().map_or(0, |it| it.slots),
            filled: collection.as_ref().map_or(0, |it| it.filled),
            shape: facts.as_ref().and_then(|it| it.shape()).unwrap_or_default().to_vec(),
            birth_times: births.len(),
            first_birth: first_birth.unwrap_or(0),
            last_birth: births.iter().copied().max().unwrap_or(0),
            is_state: group.is_state,
            is_excused,
            is_fake: matches!(&*class_name(&example.object), "FakeTensor" | "FunctionalTensor"),
            is_bounded: collection.is_some_and(|it| it.is_bounded),
            is_one_forward: weights >= LEAK_PASSES && uses.values().all(|&uses| uses < LEAK_PASSES),
            is_made_anew: birth_time(&example.object) >= births.iter().copied().max(),
            is_small_view: facts.is_some_and(|it| it.logical_bytes() < it.storage_bytes / 2),
            has_grad_graph: own_graphs().any(|it| it.1.starts_at_a_gradient),
        }
    };
    groups.iter().map(finding).collect()
}

fn is_excused(record: &Record) -> bool {
    record.is_kept || record.birth.as_ref().is_some_and(|birth| birth.site.has_warned.get())
}

fn graphs_by_anchor(walk: &Walk) -> FxHashMap<usize, Graph> {
    let mut graphs = FxHashMap::<_, Graph>::default();
    for node in walk.nodes.iter().filter(|node| node.graph_node.is_some()) {
        let graph = graphs.entry(node.anchor).or_default();
        graph.nodes += 1;
        graph.starts_at_a_gradient |= walk.nodes[node.parent].link == Some(Via::Grad);
    }
    for it in &walk.uses {
        graphs.entry(it.anchor).or_default().uses.push(it.target);
    }
    graphs
}
