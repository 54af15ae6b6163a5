//! Finds the container in which a group's paths part, which is what grows if anything does.

use std::cmp::Reverse;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::{FxHashMap, FxHashSet};

use super::walk::Walk;
use crate::leaks::LEAK_PASSES;
use crate::python::cpython::{address, class_name, each_referent, is_a};
use crate::python::host::{host, is_container};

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
    anchors: impl Iterator<Item = usize>,
    is_subject: impl Fn(usize) -> bool,
) -> Option<Collection> {
    let (mut visited, mut branches) = (FxHashSet::default(), FxHashMap::<_, usize>::default());
    for node in anchors {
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
    let is_bounded = branches.keys().any(|&node| has_a_bound(&walk.nodes[node].object));
    Some(Collection { node, slots, filled, is_bounded })
}

/// Whether it is a deque with a `maxlen`, or an `lru_cache` with a `maxsize`.
fn has_a_bound(object: &Bound<'_, PyAny>) -> bool {
    let deque = &host(object.py()).deque;
    if is_a(object, deque) {
        let maxlen = deque.bind(object.py()).getattr("maxlen");
        return (maxlen.and_then(|it| it.call_method1("__get__", (object,))))
            .is_ok_and(|bound| !bound.is_none());
    }
    // `cache_info()` runs Python code, and so would let other threads run in the middle of a census.
    // Only a bounded cache links its entries in order of use.
    let mut has_links = false;
    if class_name(object) == "functools._lru_cache_wrapper" {
        each_referent(object, |part| {
            let first = part.cast_exact::<PyDict>().ok().and_then(|it| it.iter().next());
            has_links |= first.is_some_and(|(_, it)| class_name(&it) == "functools._lru_list_elem");
        });
    }
    has_links
}
