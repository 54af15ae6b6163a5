//! The path from a root to an object, and the pattern that it shares with others.

use std::hash::BuildHasher;

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::thresholds::{DEEPEST_HOLDER, MOST_ATTRIBUTES};

use super::steps::{item, namespace_owner, steps_to};
use super::walk::Walk;
use crate::host::{Access, Holder, is_container};

/// By node: its pattern and its depth.
#[derive(Default)]
pub(super) struct Patterns(FxHashMap<usize, (u64, usize)>);

impl Patterns {
    /// Equal for paths that differ only in indices and keys, in this census and in others.
    pub(super) fn of(&mut self, walk: &Walk, node: usize) -> u64 {
        let unknown: Vec<_> =
            walk.ancestry(node).take_while(|node| !self.0.contains_key(node)).collect();
        for &node in unknown.iter().rev() {
            self.0.insert(node, self.after_its_parent(walk, node));
        }
        self.0[&node].0
    }

    fn after_its_parent(&self, walk: &Walk, node: usize) -> (u64, usize) {
        let parent = walk.nodes[node].parent;
        if parent == node {
            return (FxBuildHasher.hash_one(walk.roots.get(&node).map(Holder::to_string)), 1);
        }
        let (above, depth) = self.0[&parent];
        // An instance may keep its attributes in a dictionary or inline.
        if depth >= DEEPEST_HOLDER || namespace_owner(walk, node).is_some() {
            return (above, depth);
        }
        let steps = if is_collection(walk, parent) { item("") } else { steps_to(walk, node) };
        if steps.is_empty() {
            return (above, depth);
        }
        (FxBuildHasher.hash_one((above, steps)), depth + 1)
    }
}

/// `None` if only native code holds the object.
pub(super) fn path(walk: &Walk, node: usize) -> Option<Holder> {
    let mut nodes: Vec<_> = walk.ancestry(node).collect();
    let mut holder = walk.roots.get(&nodes.pop()?)?.clone();
    let mut links: Vec<_> = nodes.iter().rev().map(|&node| steps_to(walk, node)).collect();
    links.retain(|steps| !steps.is_empty());
    if links.len() > DEEPEST_HOLDER + DEEPEST_HOLDER / 2 {
        let middle = DEEPEST_HOLDER..links.len() - DEEPEST_HOLDER / 2;
        links.splice(middle, [vec![(Access::Omitted, String::new())]]);
    }
    holder.steps.extend(links.concat());
    Some(holder)
}

fn is_collection(walk: &Walk, node: usize) -> bool {
    let object = &walk.nodes[node].object;
    match namespace_owner(walk, node) {
        Some(_) => object.len().is_ok_and(|len| len > MOST_ATTRIBUTES),
        None => is_container(object),
    }
}
