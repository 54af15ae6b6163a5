//! The path from a root to an object, and the pattern that it shares with others.

use std::hash::BuildHasher;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::steps::{namespace_owner, step};
use super::walk::Walk;
use crate::python::host::is_container;

/// Beyond this depth, as in a linked list, paths count as alike and their middle is left out.
const DEEPEST: usize = 16;
/// A namespace with more names than this is a collection.
const MOST_ATTRIBUTES: usize = 64;

pub(super) struct Patterns<'a, 'py> {
    walk: &'a Walk<'py>,
    /// By node: its pattern and its depth.
    known: FxHashMap<usize, (u64, usize)>,
}

impl<'a, 'py> Patterns<'a, 'py> {
    pub(super) fn new(walk: &'a Walk<'py>) -> Self {
        Self { walk, known: FxHashMap::default() }
    }

    /// Equal for paths that differ only in indices and keys, in this census and in others.
    pub(super) fn of(&mut self, node: usize) -> u64 {
        let walk = self.walk;
        let unknown: Vec<_> =
            walk.ancestry(node).take_while(|it| !self.known.contains_key(it)).collect();
        for &node in unknown.iter().rev() {
            let parent = walk.nodes[node].parent;
            let (above, depth) = self.known.get(&parent).copied().unwrap_or((0, 0));
            let step = if parent == node {
                Some(walk.roots.get(&node).map(|root| root.name.clone()).unwrap_or_default())
            } else if depth >= DEEPEST || namespace_owner(walk, node).is_some() {
                // An instance may keep its attributes in a dictionary or inline.
                None
            } else if is_collection(walk, parent) {
                Some("[]".into())
            } else {
                Some(step(walk, node)).filter(|step| !step.is_empty())
            };
            let longer = |step: String| (FxBuildHasher.hash_one((above, step)), depth + 1);
            self.known.insert(node, step.map_or((above, depth), longer));
        }
        self.known[&node].0
    }
}

/// `None` if only native code holds the object.
pub(super) fn path(walk: &Walk, node: usize) -> Option<String> {
    let mut nodes: Vec<_> = walk.ancestry(node).collect();
    let root = &walk.roots.get(&nodes.pop()?)?.name;
    let mut steps: Vec<_> =
        nodes.iter().rev().map(|&node| step(walk, node)).filter(|it| !it.is_empty()).collect();
    if steps.len() > DEEPEST + DEEPEST / 2 {
        steps.splice(DEEPEST..steps.len() - DEEPEST / 2, ["...".into()]);
    }
    Some(format!("{root}{}", steps.concat()))
}

fn is_collection(walk: &Walk, node: usize) -> bool {
    let object = &walk.nodes[node].object;
    match namespace_owner(walk, node) {
        Some(_) => object.len().is_ok_and(|len| len > MOST_ATTRIBUTES),
        None => is_container(object),
    }
}
