//! Says of each group what a verdict and a remedy need: its holder, its container and its graph.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::leaks::Group;
use torcharena_core::thresholds::LEAK_PASSES;

use super::collection;
use super::devices::DeviceNames;
use super::paths::path;
use super::walk::Walk;
use crate::arenas::{BIRTHS, Record};
use crate::cpython::{address, class_name};
use crate::host::{self, Finding, Members, RootVariable};

pub(super) fn describe<'py>(
    walk: &Walk<'py>,
    groups: &[Group],
    devices: &mut DeviceNames,
    is_subject: impl Fn(usize) -> bool,
    state: &FxHashSet<usize>,
    birth_time: impl Fn(&Bound<'py, PyAny>) -> Option<u64>,
) -> Vec<Finding> {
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
        let is_here = devices.of(&example.object) == group.device && !group.is_state;
        let (mut graph_nodes, mut has_grad_graph) = (0, false);
        let mut uses = FxHashMap::<usize, usize>::default();
        for &anchor in &group.anchors {
            let Some(graph) = walk.graphs.get(&anchor) else { continue };
            if is_here && counted.insert(anchor) {
                graph_nodes += graph.nodes;
            }
            has_grad_graph |= graph.starts_at_a_gradient;
            graph.uses.iter().for_each(|&leaf| *uses.entry(leaf).or_default() += 1);
        }
        let (first_birth, last_birth) =
            (births.iter().copied().min(), births.iter().copied().max());
        // A leaf that is made afresh for each use is an input.
        let is_weight = |leaf: &&Bound<'py, PyAny>| {
            state.contains(&address(leaf)) || birth_time(leaf) < first_birth
        };
        let weights = uses.keys().filter_map(|it| named.get(it).copied()).filter(is_weight).count();

        let born = |anchor: usize| birth_time(&walk.nodes[anchor].object);
        let collection = collection::find(walk, group.anchors.iter().copied(), &is_subject, born);
        let parent = Some(example.parent).filter(|&parent| parent != group.example);
        let (stack, is_kept, was_reported) =
            match BIRTHS.read(walk.py).get(address(&example.object)) {
                Some(record) => (record.stack.clone(), record.is_kept, was_reported(record)),
                None => (None, false, false),
            };
        Finding {
            members: Members::Tensors,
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
            root_variable: root_variable(walk, group.example),
            collection: collection.as_ref().and_then(|it| path(walk, it.node)),
            owner: (collection.as_ref().map(|it| it.node).or(parent))
                .map(|owner| address(&walk.nodes[owner].object)),
            slots: collection.as_ref().map_or(0, |it| it.slots),
            filled: collection.as_ref().map_or(0, |it| it.filled),
            shape: facts.as_ref().and_then(|it| it.shape()).unwrap_or_default().to_vec(),
            birth_times: births.len(),
            first_birth: first_birth.unwrap_or(0),
            last_birth: last_birth.unwrap_or(0),
            is_state: group.is_state,
            is_kept,
            was_reported,
            is_fake: matches!(&*class_name(&example.object), "FakeTensor" | "FunctionalTensor"),
            is_bounded: collection.is_some_and(|it| it.is_bounded),
            is_one_forward: weights >= LEAK_PASSES && uses.values().all(|&uses| uses < LEAK_PASSES),
            is_made_anew: birth_time(&example.object) >= last_birth,
            is_small_view: facts.is_some_and(|it| it.logical_bytes() < it.storage_bytes / 2),
            has_grad_graph,
        }
    };
    groups.iter().map(finding).collect()
}

pub(super) fn root_variable(walk: &Walk, node: usize) -> Option<RootVariable> {
    let top = walk.ancestry(node).last()?;
    let (root, value) = (walk.roots.get(&top)?, &walk.nodes[top].object);
    let lasts = host::native(value).is_none() && !value.is_instance_of::<PyTuple>();
    (lasts && root.code.is_some())
        .then(|| (root.name.clone(), address(value), value.get_type_ptr() as usize))
}

fn was_reported(record: &Record) -> bool {
    record.birth.as_ref().is_some_and(|birth| birth.site.has_warned.get())
}
