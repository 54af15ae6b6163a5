//! Goes through what autograd graphs have saved.

use pyo3::prelude::*;
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::python::cpython::CollectorPaused;
use crate::python::reach::backward;
use crate::sys::autograd_state::each_saved;
use crate::sys::graph::Edge;
use crate::sys::tensor::{Facts, Native};

/// The nodes that need no second visit, by address and number.
pub(crate) struct Visited {
    nodes: FxHashSet<(usize, u64)>,
    largest_walk: usize,
}

impl Visited {
    pub(crate) const fn new() -> Self {
        Self { nodes: FxHashSet::with_hasher(FxBuildHasher), largest_walk: 0 }
    }

    /// Visits what is saved behind a tensor, in the nodes that are new. No other thread may be
    /// changing the tensor, and `visit` must run no Python code.
    pub(crate) fn walk(&mut self, py: Python<'_>, tensor: Native, mut visit: impl FnMut(&Facts)) {
        if PyErr::occurred(py) {
            return;
        }
        // Nothing says when a node dies. Forgetting all of them this seldom costs a constant factor.
        if self.nodes.len() > 2 * self.largest_walk + (1 << 14) {
            self.nodes.clear();
        }
        let (_paused, before) = (CollectorPaused::new(py), self.nodes.len());
        let mut work = Vec::from_iter(Edge::as_it_stands(tensor));
        while let Some(edge) = work.pop() {
            let node = edge.facts();
            let key = (node.id, node.sequence);
            let is_new = node.leaf().is_none() && !self.nodes.contains(&key);
            if is_new && !backward::is_running(py, node.id) {
                self.nodes.insert(key);
                // SAFETY: no pass is running through the node, and the rest was seen to above.
                unsafe { each_saved(py, &edge, |saved| visit(&saved.facts())) };
                work.extend(edge.next());
            }
        }
        self.largest_walk = self.largest_walk.max(self.nodes.len() - before);
    }
}
