//! Finds the containers that hold much memory other than tensors: arrays, bytes, text and objects.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::profile::Place;
use torcharena_core::thresholds::{LEAK_PASSES, SMALLEST_PILE};

use super::collection::has_a_bound;
use super::describe::root_variable;
use super::paths::{Patterns, path};
use super::steps::namespace_owner;
use super::walk::Walk;
use crate::cpython::{
    address, array_data, can_refer, each_referent, reference_count, shallow_bytes,
};
use crate::host::{self, Finding, Members, is_container};
use crate::job::arrays;

/// What a dictionary or a set spends on each reference, and what any other object does.
const ENTRY_BYTES: usize = 24;
const POINTER_BYTES: usize = 8;

/// Of a node, with all that the walk reached through it.
#[derive(Clone, Copy, Default)]
struct Size {
    bytes: usize,
    in_arrays: usize,
    /// In containers that stop growing by themselves.
    bounded: usize,
    heaviest_child: usize,
}

/// A pile is an array, or the outermost container whose bytes are not mostly in one of its entries.
pub(super) fn find(walk: &Walk, patterns: &mut Patterns) -> Vec<Finding> {
    // A tensor that wraps an array has counted its bytes.
    let tensors = walk.nodes.iter().filter_map(|node| host::facts(&node.object));
    let wrapped: FxHashSet<_> = tensors.map(|facts| facts.data).collect();
    let own_data = |node: usize| {
        let (object, bytes) = (&walk.nodes[node].object, walk.owned_array_bytes(node)?);
        // SAFETY: only an array has such bytes.
        Some((unsafe { array_data(object) }, bytes)).filter(|it| !wrapped.contains(&it.0))
    };

    let mut sizes = vec![Size::default(); walk.nodes.len()];
    for (index, node) in walk.nodes.iter().enumerate().rev() {
        if node.graph_node.is_some() || host::native(&node.object).is_some() {
            continue;
        }
        let (size, data) = (&mut sizes[index], own_data(index).map_or(0, |it| it.1));
        size.bytes += own_bytes(&node.object, |it| walk.is_array(it)) + data;
        size.in_arrays += data;
        if size.bytes >= SMALLEST_PILE / LEAK_PASSES && has_a_bound(&node.object) {
            size.bounded = size.bytes;
        }
        let size = *size;
        if node.parent != index {
            let above = &mut sizes[node.parent];
            above.bytes += size.bytes;
            above.in_arrays += size.in_arrays;
            above.bounded += size.bounded;
            above.heaviest_child = above.heaviest_child.max(size.bytes);
        }
    }

    // By node: the pile that it is in. By pile: its arrays' bytes by line.
    let mut piles = vec![None; walk.nodes.len()];
    let mut lines = FxHashMap::<usize, FxHashMap<Place, usize>>::default();
    for (index, node) in walk.nodes.iter().enumerate() {
        let Size { bytes, heaviest_child, .. } = sizes[index];
        let is_even = || {
            is_container(&node.object)
                && heaviest_child <= bytes / 2
                && namespace_owner(walk, index).is_none()
        };
        let data = own_data(index);
        let is_pile = || bytes >= SMALLEST_PILE && (data.is_some() || is_even());
        piles[index] = piles[node.parent].or_else(|| is_pile().then_some(index));
        if let Some(lines) = piles[index].map(|pile| lines.entry(pile).or_default())
            && let Some((place, bytes)) = data.and_then(|it| Some((arrays::place_of(it.0)?, it.1)))
        {
            *lines.entry(place).or_default() += bytes;
        }
    }

    let finding = |(node, lines): (usize, FxHashMap<Place, usize>)| {
        let (size, object) = (sizes[node], &walk.nodes[node].object);
        let (slots, filled) = entries(object);
        let born = lines.into_iter().max_by_key(|(place, bytes)| (*bytes, place.number));
        let has_arrays = size.in_arrays > size.bytes / 2;
        let mut holders = walk.ancestry(node).map(|it| &walk.nodes[it].object);
        Finding {
            device: "cpu".into(),
            members: if has_arrays { Members::Arrays } else { Members::Objects },
            born: born.filter(|_| has_arrays).map(|it| (&it.0).into()),
            count: filled.max(1),
            direct_bytes: size.bytes,
            holder: path(walk, node),
            pattern: patterns.of(walk, node),
            root_variable: root_variable(walk, node),
            owner: Some(address(object)),
            slots,
            filled,
            is_bounded: size.bounded > size.bytes / 2 || holders.any(has_a_bound),
            ..Finding::default()
        }
    };
    lines.into_iter().map(finding).collect()
}

/// With its share of what it refers to that is no node, such as text and numbers.
fn own_bytes<'py>(
    object: &Bound<'py, PyAny>,
    is_array: impl Fn(&Bound<'py, PyAny>) -> bool,
) -> usize {
    let share = |it: &Bound<'py, PyAny>, own_references: usize| match can_refer(it) || is_array(it)
    {
        true => 0,
        false => shallow_bytes(it) / reference_count(it).saturating_sub(own_references).max(1),
    };
    let mut bytes = shallow_bytes(object);
    match object.cast_exact::<PyDict>() {
        // The collector is not shown keys that are text.
        Ok(dict) => dict.iter().for_each(|(key, value)| {
            bytes += 2 * ENTRY_BYTES + share(&key, 1) + share(&value, 1);
        }),
        Err(_) => each_referent(object, |it| bytes += POINTER_BYTES + share(it, 0)),
    }
    bytes
}

/// How many a container has, and how many of those are not `None`.
fn entries(object: &Bound<'_, PyAny>) -> (usize, usize) {
    let (mut slots, mut filled) = (0, 0);
    let mut count = |entry: &Bound<PyAny>| {
        slots += 1;
        filled += usize::from(!entry.is_none());
    };
    match (object.cast::<PyDict>(), object.cast::<PyList>()) {
        (Ok(dict), _) => dict.iter().for_each(|(_, value)| count(&value)),
        (_, Ok(list)) => list.iter().for_each(|item| count(&item)),
        _ => each_referent(object, |it| {
            if address(it) != object.get_type_ptr() as usize {
                count(it);
            }
        }),
    }
    (slots, filled)
}
