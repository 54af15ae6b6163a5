//! Takes survivors off their nodes, and later joins the stand-ins to what remains.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::leaks::Line;
use torcharena_torch::Thrown;
use torcharena_torch::graph::{Edge, Explanation, WeakTensor};
use torcharena_torch::tensor::Native;

use super::links::{self, NewNode, OldNode};
use super::map::GraphMap;
use crate::cpython::{address, from_hook, is_in_call, operands_of_other_threads};
use crate::host::{self, ArenaError, SourceLine, callbacks};
use crate::reach::backward::{self, GraphEdit, grad_of};

/// A node's stand-in, and the tensors that were moved from the one to the other.
struct Cut {
    stand_in: Edge,
    tensors: Vec<WeakTensor>,
}

pub struct Cuts<'py> {
    py: Python<'py>,
    arena_line: Arc<SourceLine>,
    map: GraphMap,
    /// By the node's index in the map.
    cuts: BTreeMap<usize, Cut>,
    _edit: Option<GraphEdit<'py>>,
}

impl<'py> Cuts<'py> {
    /// Finalizers may run.
    pub fn make(
        py: Python<'py>,
        survivors: Vec<Bound<'py, PyAny>>,
        first_node: u64,
        line: &Line,
    ) -> PyResult<Self> {
        let (arena_line, map) = (Arc::new(line.into()), GraphMap::new(first_node));
        let mut this = Self { py, arena_line, map, cuts: BTreeMap::new(), _edit: None };
        let is_shared = |it| host::facts(it).is_some_and(|facts| facts.other_users() > 0);
        let lent =
            survivors.iter().any(is_shared).then(|| operands_of_other_threads(py)).transpose()?;
        // A running call reads its tensor's node without the GIL.
        let is_in_use =
            |it: usize| is_in_call(py, it) || lent.as_ref().is_some_and(|lent| lent.contains(&it));
        let mut old_edges = Vec::new();
        for survivor in survivors.iter().filter(|it| !is_in_use(address(it))) {
            let Some(tensor) = host::native(survivor) else { continue };
            // A base or gradient that has a Python object is a survivor, or not, in its own right.
            let facts = tensor.facts();
            let related = [facts.base, grad_of(survivor, &facts)].into_iter().flatten();
            let hidden = related.filter(|it| it.facts().python_object().is_none());
            old_edges.extend([tensor].into_iter().chain(hidden).filter_map(|it| this.cut(it)));
        }
        // Other threads run while the graph is freed, and must not start a pass over half an edit.
        let edited = old_edges.iter().chain(this.cuts.values().map(|cut| &cut.stand_in));
        this._edit = Some(GraphEdit::begin(py, edited.map(|edge| edge.facts().id).collect()));
        drop((survivors, old_edges));
        Ok(this)
    }

    /// Returns the edge that the tensor had.
    fn cut(&mut self, tensor: Native) -> Option<Edge> {
        let _node = Edge::as_it_stands(tensor)
            .filter(|it| !backward::is_running(self.py, it.facts().id))?;
        let old = Edge::for_gradient_of(tensor)?;
        let facts = old.facts();
        if facts.sequence < self.map.first_node || facts.is_freed {
            return None;
        }
        let node = self.map.add(&old);
        if !self.cuts.contains_key(&node) {
            let stand_in = old.freed(false, self.arena_line.clone())?;
            old.move_tensor_hooks_to(&stand_in).ok()?;
            self.cuts.insert(node, Cut { stand_in, tensors: Vec::new() });
        }
        let cut = self.cuts.get_mut(&node)?;
        cut.stand_in.attach_to(tensor).ok()?;
        cut.tensors.push(WeakTensor::new(tensor));
        Some(old)
    }

    /// Call it once all that the block will release is gone.
    pub fn mend(mut self) -> PyResult<()> {
        let undone = self.cuts.iter().try_for_each(|(&node, cut)| self.undo_if_alive(node, cut));
        // The stand-ins of tensors that have died since go here, with their hooks.
        let weak: Vec<_> =
            self.cuts.iter().map(|(&node, cut)| (node, cut.stand_in.downgrade())).collect();
        self.cuts.clear();
        let stand_ins =
            weak.into_iter().filter_map(|(node, it)| Some((node, it.upgrade()?))).collect();
        undone
            .and(self.link(&stand_ins))
            .map_err(|thrown| ArenaError::new_err(format!("cannot free a graph: {}", thrown.0)))
    }

    /// Another holder's graph runs through the node, and must still reach its tensors and hooks.
    fn undo_if_alive(&self, node: usize, cut: &Cut) -> Result<(), Thrown> {
        let Some(old) = self.map.nodes[node].weak.upgrade() else { return Ok(()) };
        for tensor in cut.tensors.iter().filter_map(WeakTensor::upgrade) {
            // An in-place operation may have given it yet another node meanwhile.
            if Native::from(&tensor).facts().node() == Some(cut.stand_in.facts().id) {
                old.attach_to((&tensor).into())?;
            }
        }
        cut.stand_in.move_tensor_hooks_to(&old)
    }

    fn link(&self, stand_ins: &FxHashMap<usize, Edge>) -> Result<(), Thrown> {
        let alive: Vec<_> = self.map.nodes.iter().map(|node| node.weak.upgrade()).collect();
        let old_nodes = self.map.nodes.iter().enumerate().map(|(index, node)| OldNode {
            next: &node.next,
            is_alive: alive[index].is_some(),
            has_stand_in: stand_ins.contains_key(&index),
        });
        // Equal junctions are made once, or a loop would gain another set with every pass.
        let (mut junctions, mut by_targets) =
            (FxHashMap::<_, Edge>::default(), FxHashMap::default());
        for (source, targets) in links::plan(&old_nodes.collect::<Vec<_>>()) {
            let edge_to = |target| match target {
                NewNode::Alive(node) => alive[node].clone(),
                NewNode::StandIn(node) => stand_ins.get(&node).cloned(),
                NewNode::Junction(node) => junctions.get(&node).cloned(),
            };
            let mut seen = FxHashSet::default();
            let targets: Vec<_> = targets
                .into_iter()
                .filter_map(edge_to)
                .filter(|it| seen.insert(it.facts().id))
                .collect();
            let link = |from: &Edge| targets.iter().try_for_each(|target| from.link_to(target));
            match (source, &targets[..]) {
                (NewNode::StandIn(node), _) => link(&stand_ins[&node])?,
                (NewNode::Junction(node), [only]) => drop(junctions.insert(node, only.clone())),
                (NewNode::Junction(node), [first, ..]) => {
                    let mut key: Vec<_> = seen.into_iter().collect();
                    key.sort_unstable();
                    if !by_targets.contains_key(&key) {
                        let junction = first.freed(true, self.arena_line.clone());
                        let junction = junction.ok_or_else(|| Thrown("out of memory".into()))?;
                        link(&junction)?;
                        by_targets.insert(key.clone(), junction);
                    }
                    junctions.insert(node, by_targets[&key].clone());
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Explanation for SourceLine {
    fn raise(&self) {
        from_hook(|py| {
            host::built_error(py, callbacks(py).freed_graph_error(py, self.clone())).restore(py)
        });
    }
}
