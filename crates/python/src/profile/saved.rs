//! Goes through what autograd graphs have saved.

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_torch::autograd_state::each_saved;
use torcharena_torch::graph::Edge;
use torcharena_torch::tensor::Facts;

use crate::cpython::CollectorPaused;
use crate::reach::backward;

/// The nodes that need no second visit, by address and number, and whether that was for backward.
pub struct Visited {
    nodes: FxHashMap<(usize, u64), bool>,
    largest_walk: usize,
}

impl Visited {
    pub const fn new() -> Self {
        Self { nodes: FxHashMap::with_hasher(FxBuildHasher), largest_walk: 0 }
    }

    /// Visits what is saved behind a node, in the nodes that are new, or new to backward. `visit`
    /// must run no Python code.
    pub fn walk(
        &mut self,
        py: Python<'_>,
        root: Option<Edge>,
        is_for_backward: bool,
        mut visit: impl FnMut(&Facts),
    ) {
        if PyErr::occurred(py) {
            return;
        }
        // Nothing says when a node dies. Forgetting all of them this seldom costs a constant
        // factor.
        if self.nodes.len() > 2 * self.largest_walk + (1 << 14) {
            self.nodes.clear();
        }
        let (_paused, before) = (CollectorPaused::new(py), self.nodes.len());
        let mut work = Vec::from_iter(root);
        while let Some(edge) = work.pop() {
            let node = edge.facts();
            let key = (node.id, node.sequence);
            let is_new = node.leaf().is_none() && self.nodes.get(&key) < Some(&is_for_backward);
            if is_new && !backward::is_running(py, node.id) {
                self.nodes.insert(key, is_for_backward);
                // SAFETY: no pass is running through the node, and the rest was seen to above.
                unsafe { each_saved(py, &edge, |saved| visit(&saved.facts())) };
                work.extend(edge.next());
            }
        }
        self.largest_walk = self.largest_walk.max(self.nodes.len() - before);
    }
}
