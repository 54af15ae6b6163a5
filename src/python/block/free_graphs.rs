//! `free_graphs=True`: frees the graph behind survivors, and keeps every backward pass honest.
//!
//! Each survivor's edge is pointed at a node that raises, and the old graph is let go. Then we see
//! what is still alive. The engine skips nodes that lead to no requested input, so each new node
//! gets edges to all that remains of what lay behind it.

use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::leaks::Line;
use crate::python::host::{self, SourceLine, callbacks};
use crate::sys::graph::{Edge, Explanation, WeakEdge, WeakTensor};
use crate::sys::tensor::Native;

struct Node {
    weak: WeakEdge,
    /// Holds a node that is older than the block, which is not ours to free.
    _older: Option<Edge>,
    next: Vec<usize>,
    /// The cuts that took a tensor off this node.
    cuts: Vec<usize>,
}

struct Cut {
    tensor: WeakTensor,
    node: usize,
    old: WeakEdge,
    new: WeakEdge,
}

#[derive(Default)]
pub(super) struct Cuts {
    nodes: Vec<Node>,
    index: FxHashMap<usize, usize>,
    cuts: Vec<Cut>,
}

impl Cuts {
    /// Finalizers may run.
    pub(super) fn make(survivors: Vec<Bound<'_, PyAny>>, first_node: u64, line: &Line) -> Self {
        let line = &Arc::new(SourceLine::from(line));
        let (mut cuts, mut old_edges) = (Self::default(), Vec::new());
        for tensor in survivors.iter().filter_map(host::native) {
            // A base or gradient that has a Python object is a survivor, or not, in its own right.
            let facts = tensor.facts();
            let hidden = [facts.base, facts.grad].into_iter().flatten();
            for tensor in
                [tensor].into_iter().chain(hidden.filter(|it| it.facts().python_object().is_none()))
            {
                old_edges.extend(cuts.cut(tensor, first_node, line));
            }
        }
        drop((survivors, old_edges));
        cuts
    }

    fn cut(&mut self, tensor: Native, first_node: u64, line: &Arc<SourceLine>) -> Option<Edge> {
        let old = Edge::of(tensor)
            .filter(|it| it.facts().sequence >= first_node && !it.facts().is_freed)?;
        let new = Edge::freed(tensor, line.clone())?;
        let node = self.map(&old, first_node);
        new.attach_to(tensor).ok()?;
        self.nodes[node].cuts.push(self.cuts.len());
        let tensor = WeakTensor::new(tensor);
        self.cuts.push(Cut { tensor, node, old: old.downgrade(), new: new.downgrade() });
        Some(old)
    }

    /// Records the block's part of the graph behind `root`, and returns its index.
    fn map(&mut self, root: &Edge, first_node: u64) -> usize {
        let mut work = Vec::new();
        let root = self.add(root, first_node, true, &mut work);
        while let Some((node, edge)) = work.pop() {
            // Looking one step past an earlier pass's node lets it go, so that no chain builds up.
            let look_past_freed = !edge.facts().is_freed;
            let next =
                edge.next().map(|next| self.add(&next, first_node, look_past_freed, &mut work));
            self.nodes[node].next = next.collect();
        }
        root
    }

    fn add(
        &mut self,
        edge: &Edge,
        first_node: u64,
        look_past_freed: bool,
        work: &mut Vec<(usize, Edge)>,
    ) -> usize {
        let facts = edge.facts();
        *self.index.entry(facts.id).or_insert_with(|| {
            let weak = edge.downgrade();
            let is_ours =
                if facts.is_freed { look_past_freed } else { facts.sequence >= first_node };
            let mut _older = weak.upgrade().filter(|_| !facts.is_leaf);
            if is_ours {
                work.extend(_older.take().map(|edge| (self.nodes.len(), edge)));
            }
            self.nodes.push(Node { weak, _older, next: Vec::new(), cuts: Vec::new() });
            self.nodes.len() - 1
        })
    }

    /// Call it once all that the block will release is gone.
    pub(super) fn mend(self) -> PyResult<()> {
        let alive: Vec<_> = self.nodes.iter().map(|node| node.weak.upgrade()).collect();
        let mut new_edges: Vec<_> = self.cuts.iter().map(|cut| cut.new.upgrade()).collect();
        let mut outcome = Ok(());
        // A node takes no more edges once another leads to it, so the oldest go first.
        for node in self.oldest_first() {
            for &index in &self.nodes[node].cuts {
                let cut = &self.cuts[index];
                let Some(new) = &new_edges[index] else { continue };
                if let Some(old) = cut.old.upgrade() {
                    // Another holder's graph runs through here, and must still reach this tensor.
                    let tensor = cut.tensor.upgrade();
                    outcome = outcome.and(tensor.map_or(Ok(()), |it| old.attach_to((&it).into())));
                    new_edges[index] = None;
                    continue;
                }
                let (mut work, mut seen) =
                    (self.nodes[cut.node].next.clone(), FxHashSet::default());
                while let Some(behind) = work.pop() {
                    if !seen.insert(behind) {
                        continue;
                    }
                    let replacements = self.nodes[behind].cuts.iter().map(|&cut| &new_edges[cut]);
                    let remains: Vec<_> = replacements.chain([&alive[behind]]).flatten().collect();
                    if remains.is_empty() {
                        work.extend(&self.nodes[behind].next);
                    }
                    outcome = outcome.and(remains.into_iter().try_for_each(|it| new.link_to(it)));
                }
            }
        }
        outcome.map_err(|thrown| {
            host::ArenaError::new_err(format!("cannot free a graph that is in use: {}", thrown.0))
        })
    }

    /// Each node after all that it leads to.
    fn oldest_first(&self) -> Vec<usize> {
        let (mut order, mut seen) = (Vec::new(), vec![false; self.nodes.len()]);
        let mut work: Vec<_> = self.cuts.iter().map(|cut| (cut.node, false)).collect();
        while let Some((node, is_done)) = work.pop() {
            if is_done {
                order.push(node);
            } else if !std::mem::replace(&mut seen[node], true) {
                work.push((node, true));
                work.extend(self.nodes[node].next.iter().map(|&next| (next, false)));
            }
        }
        order
    }
}

impl Explanation for SourceLine {
    fn raise(&self) {
        Python::try_attach(|py| callbacks(py).freed_graph_error(py, self.clone()).restore(py));
    }
}
