//! What an autograd graph holds, as Python objects. No unpack hook runs.

use pyo3::prelude::*;
use pyo3::types::{PyFunction, PyModule, PyString, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_torch::graph::Edge;
use torcharena_torch::spill::Peeking;

use super::backward;
use super::in_use::may_be_changing;
use crate::cpython::{CollectorPaused, address, can_refer, each_referent, interned, is_a};
use crate::host::{self, host};

/// A node of an autograd graph, as libtorch and as Python know it.
#[derive(Clone)]
pub struct GraphNode<'py> {
    pub edge: Edge,
    pub object: Bound<'py, PyAny>,
}

impl<'py> GraphNode<'py> {
    /// `None` for a leaf, and while a call may be replacing the tensor's node.
    pub fn of(tensor: &Bound<'py, PyAny>) -> Option<Self> {
        let native = host::native(tensor).filter(|_| !may_be_changing(tensor))?;
        Self::new(tensor.py(), Edge::as_it_stands(native)?)
    }

    pub fn next(&self) -> Vec<Self> {
        self.edge.next().filter_map(|edge| Self::new(self.object.py(), edge)).collect()
    }

    fn new(py: Python<'py>, edge: Edge) -> Option<Self> {
        Some(Self { object: edge.to_python(py).ok()?, edge })
    }
}

#[derive(Default)]
pub struct Graphs<'py> {
    /// By class of node: the attributes that give what it saved.
    saved_names: FxHashMap<usize, Vec<Bound<'py, PyString>>>,
}

impl<'py> Graphs<'py> {
    /// Saved tensors, what pack hooks made of them, the hooks, and a leaf node's tensor.
    /// `None` while a backward pass may be freeing them. The collector must be paused.
    pub fn saved_by(&mut self, node: &GraphNode<'py>) -> Option<Vec<Bound<'py, PyAny>>> {
        let (facts, node) = (node.edge.facts(), &node.object);
        let (py, class) = (node.py(), node.get_type());
        if facts.leaf().is_none() && backward::is_running(py, facts.id) {
            return None;
        }
        let names = self.saved_names.entry(address(&class)).or_insert_with(|| {
            let is_saved = |name: &str| name.starts_with("_raw_saved_") || name == "variable";
            let names =
                class.dir().into_iter().flatten().filter_map(|it| it.cast_into::<PyString>().ok());
            names.filter(|it| it.to_str().is_ok_and(is_saved)).collect()
        });
        let (mut found, _peeking) = (Vec::new(), Peeking::new());
        // A getter raises once backward has freed what it saved.
        for saved in names.iter().filter_map(|name| node.getattr(name).ok()) {
            if host::native(&saved).is_some() {
                found.push(saved);
                continue;
            }
            let all = saved
                .cast::<PyTuple>()
                .map_or_else(|_| vec![saved.clone()], |it| it.iter().collect());
            let parts = [interned!(py, "data"), interned!(py, "unpack_hook")];
            found.extend(
                all.iter().flat_map(|saved| parts.map(|part| saved.getattr(part).ok())).flatten(),
            );
        }
        found.retain(can_refer);
        Some(found)
    }

    /// The addresses of the tensors that backward passes from `roots` may need, among them those
    /// that only Python objects hold, such as the random state of a checkpoint.
    /// `None` if a node that this thread made from `first_node` on cannot be read just now.
    pub fn needs(
        &mut self,
        py: Python<'py>,
        roots: &[Bound<'py, PyAny>],
        first_node: u64,
    ) -> Option<FxHashSet<usize>> {
        let _paused = CollectorPaused::new(py);
        let mut nodes: Vec<_> = roots.iter().filter_map(GraphNode::of).collect();
        let (mut work, mut seen_nodes) = (Vec::new(), FxHashSet::default());
        while let Some(node) = nodes.pop() {
            let facts = node.edge.facts();
            if seen_nodes.insert(facts.id) {
                match self.saved_by(&node) {
                    Some(saved) => work.extend(saved),
                    None if facts.is_from_this_thread && facts.sequence >= first_node => {
                        return None;
                    }
                    None => {}
                }
                // All that lies behind an older node is older still, however long it has grown.
                if !facts.is_from_this_thread || facts.sequence >= first_node {
                    nodes.extend(node.next());
                }
                work.push(node.object);
            }
        }
        let (mut seen, mut alive) = (FxHashSet::default(), Vec::new());
        while let Some(object) = work.pop() {
            let leads_everywhere = object.is_instance_of::<PyType>()
                || object.is_instance_of::<PyModule>()
                || is_a(&object, &host(py).module);
            if leads_everywhere || !seen.insert(address(&object)) {
                continue;
            }
            if object.is_instance_of::<PyFunction>() {
                let parts = ["__closure__", "__defaults__"];
                work.extend(parts.iter().filter_map(|part| object.getattr(part).ok()));
            } else {
                each_referent(&object, |it| work.extend(can_refer(it).then(|| it.clone())));
            }
            // An address identifies an object only while it lives.
            alive.push(object);
        }
        Some(alive.iter().filter(|object| host::native(object).is_some()).map(address).collect())
    }
}
