//! Finds the container in which a group's paths part, which is what grows if anything does.

use std::cmp::Reverse;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::thresholds::LEAK_PASSES;

use super::walk::Walk;
use crate::cpython::{address, class_name, each_referent, is_a};
use crate::host::{host, is_container};

pub(super) struct Collection {
    pub(super) node: usize,
    /// Its entries, and how many of them lead to the group or are `is_subject` themselves.
    /// Both are zero unless it is a plain container.
    pub(super) slots: usize,
    pub(super) filled: usize,
    /// It, or another container in which the paths part, has a size that it never exceeds.
    pub(super) is_bounded: bool,
}

/// The outermost container that many of the paths part in. `None` if they part nowhere.
pub(super) fn find(
    walk: &Walk,
    anchors: impl Iterator<Item = usize> + Clone,
    is_subject: impl Fn(usize) -> bool,
    birth_time: impl Fn(usize) -> Option<u64>,
) -> Option<Collection> {
    let (mut visited, mut branches) = (FxHashSet::default(), FxHashMap::<_, usize>::default());
    for node in anchors.clone() {
        for node in walk.ancestry(node).take_while(|&node| visited.insert(node)) {
            let parent = walk.nodes[node].parent;
            *branches.entry(parent).or_default() += usize::from(parent != node);
        }
    }
    // Paths from many roots, such as callbacks of `atexit`, part before any container.
    if visited.iter().filter(|&&node| walk.nodes[node].parent == node).count() >= LEAK_PASSES {
        return None;
    }
    branches.retain(|_, branches| *branches > 1);
    // The walk is breadth first, so an outer container has a lower index.
    let rank = |&(&node, &branches): &(&usize, &usize)| (branches.min(LEAK_PASSES), Reverse(node));
    let (&node, _) = branches.iter().max_by_key(rank)?;

    let on_paths: FxHashSet<_> =
        visited.iter().map(|&it| address(&walk.nodes[it].object)).collect();
    let (object, mut slots, mut filled) = (&walk.nodes[node].object, 0, 0);
    let mut count = |entry: &Bound<PyAny>| {
        slots += 1;
        filled += usize::from(on_paths.contains(&address(entry)) || is_subject(address(entry)));
    };
    match object.cast::<PyDict>() {
        Ok(dict) => dict.values().iter().for_each(|value| count(&value)),
        Err(_) if is_container(object) => each_referent(object, |it| {
            if address(it) != object.get_type_ptr() as usize {
                count(it);
            }
        }),
        Err(_) => {}
    }
    branches.retain(|&node, _| has_a_bound(&walk.nodes[node].object));
    let births = anchors.filter_map(|it| Some((it, birth_time(it)?)));
    let is_bounded =
        !branches.is_empty() && !entries_grow(walk, births, |it| branches.contains_key(&it));
    Some(Collection { node, slots, filled, is_bounded })
}

/// A bound limits the number of entries, and not the size of each. Entries that are only added
/// follow one another in time, while those that grow gain members side by side.
fn entries_grow(
    walk: &Walk,
    births: impl Iterator<Item = (usize, u64)>,
    is_bounded: impl Fn(usize) -> bool,
) -> bool {
    // By entry: its members, and the first and last of their births.
    let mut entries = FxHashMap::<_, (usize, u64, u64)>::default();
    let (mut first, mut last) = (u64::MAX, 0);
    for (anchor, time) in births {
        (first, last) = (first.min(time), last.max(time));
        if let Some(entry) = walk.ancestry(anchor).find(|&it| is_bounded(walk.nodes[it].parent)) {
            let it = entries.entry(entry).or_insert((0, time, time));
            *it = (it.0 + 1, it.1.min(time), it.2.max(time));
        }
    }
    let grows = |it: &&(usize, u64, u64)| it.0 >= LEAK_PASSES && 2 * (it.2 - it.1) > last - first;
    entries.values().filter(grows).count() > 1
}

/// Whether it is a deque with a `maxlen`, or an `lru_cache` with a `maxsize`.
pub(super) fn has_a_bound(object: &Bound<'_, PyAny>) -> bool {
    let deque = &host(object.py()).deque;
    if is_a(object, deque) {
        let maxlen = deque.bind(object.py()).getattr("maxlen");
        return (maxlen.and_then(|it| it.call_method1("__get__", (object,))))
            .is_ok_and(|bound| !bound.is_none());
    }
    // `cache_info()` runs Python code, and so would let other threads run in the middle of a
    // census. Only a bounded cache links its entries in order of use.
    let mut has_links = false;
    if class_name(object) == "functools._lru_cache_wrapper" {
        each_referent(object, |part| {
            let first = part.cast_exact::<PyDict>().ok().and_then(|it| it.iter().next());
            has_links |= first.is_some_and(|(_, it)| class_name(&it) == "functools._lru_list_elem");
        });
    }
    has_links
}
