//! The shape of a block's part of an autograd graph, which outlasts the graph itself.

use rustc_hash::FxHashMap;
use torcharena_torch::graph::{Edge, WeakEdge};

pub(super) struct Node {
    pub(super) weak: WeakEdge,
    /// Holds a node that is older than the block, which is not ours to free.
    _older: Option<Edge>,
    pub(super) next: Vec<usize>,
}

pub(super) struct GraphMap {
    pub(super) first_node: u64,
    pub(super) nodes: Vec<Node>,
    /// By the node's id.
    index: FxHashMap<usize, usize>,
}

impl GraphMap {
    pub(super) fn new(first_node: u64) -> Self {
        Self { first_node, nodes: Vec::new(), index: FxHashMap::default() }
    }

    /// Records what lies behind `root`, which the caller keeps alive, and returns its index.
    pub(super) fn add(&mut self, root: &Edge) -> usize {
        let mut work = Vec::new();
        let root = self.add_node(root, true, &mut work);
        while let Some((node, edge)) = work.pop() {
            // Looking one step past an earlier pass's stand-in lets it go, so no chain builds up.
            let look_past_freed = !edge.facts().is_freed;
            let next = edge.next().map(|next| self.add_node(&next, look_past_freed, &mut work));
            self.nodes[node].next = next.collect();
        }
        root
    }

    fn add_node(
        &mut self,
        edge: &Edge,
        look_past_freed: bool,
        work: &mut Vec<(usize, Edge)>,
    ) -> usize {
        let facts = edge.facts();
        *self.index.entry(facts.id).or_insert_with(|| {
            let is_ours = match facts.is_freed {
                true => look_past_freed || facts.is_junction,
                false => facts.sequence >= self.first_node,
            };
            let mut _older = facts.leaf().is_none().then(|| edge.clone());
            if is_ours {
                work.extend(_older.take().map(|edge| (self.nodes.len(), edge)));
            }
            self.nodes.push(Node { weak: edge.downgrade(), _older, next: Vec::new() });
            self.nodes.len() - 1
        })
    }
}
