//! Walks the live objects breadth first, so that each object is reached by its shortest path.

use std::time::Instant;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyFunction, PyInt, PyList, PyString, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::leaks::Via;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_core::spill::CensusGuard;
use torcharena_torch::object::to_python;

use crate::cpython::{
    address, can_refer, class_name, each_referent, interned, is_a, namespaces_of,
};
use crate::host::{self, Holder, host};
use crate::reach::backward::grad_of;
use crate::reach::{GraphNode, Graphs};

#[derive(Clone)]
pub(super) struct Node<'py> {
    pub(super) object: Bound<'py, PyAny>,
    /// A root is its own parent.
    pub(super) parent: usize,
    /// How the parent holds it, unless that is by a Python reference.
    pub(super) link: Option<Via>,
    /// The last object on the path that Python code can refer to by itself.
    pub(super) anchor: usize,
    /// The weightiest link between the anchor and it.
    pub(super) via: Option<Via>,
    /// The sequence number of the autograd node that it is, or that saved it.
    pub(super) sequence: Option<u64>,
    pub(super) graph_node: Option<GraphNode<'py>>,
}

/// The autograd graph that one anchor holds.
#[derive(Default)]
pub(super) struct Graph {
    pub(super) nodes: usize,
    pub(super) starts_at_a_gradient: bool,
    /// For each edge to a leaf tensor, or to the cast that autocast keeps for one: its target.
    pub(super) uses: Vec<usize>,
}

/// An object whose holders are wanted. The walk never goes through it.
#[derive(Default)]
pub(super) struct Target<'py> {
    pub(super) address: usize,
    /// One for each reference to it.
    pub(super) arrivals: Vec<Node<'py>>,
    /// Every named root, those that the walk had seen before included.
    pub(super) names: Vec<(usize, Holder)>,
}

pub(super) struct Walk<'py> {
    pub(super) py: Python<'py>,
    pub(super) nodes: Vec<Node<'py>>,
    /// By node. A root without a name is held by native code.
    pub(super) roots: FxHashMap<usize, Holder>,
    /// By anchor.
    pub(super) graphs: FxHashMap<usize, Graph>,
    pub(super) target: Option<Target<'py>>,
    seen: FxHashSet<usize>,
    /// Classes, modules and globals lead everywhere. They wait here, with the node that led to
    /// each.
    waiting: Option<FxHashMap<usize, (Bound<'py, PyAny>, usize)>>,
    /// How many nodes have had their Python references followed, and their native ones.
    followed: usize,
    followed_natively: usize,
    /// `numpy.ndarray`, and its descriptors `base` and `nbytes`.
    array: Option<(Py<PyAny>, [Bound<'py, PyAny>; 2])>,
    reader: Graphs<'py>,
    /// Fields drop in order, so this outlasts every reference.
    _guard: CensusGuard,
}

impl<'py> Walk<'py> {
    pub(super) fn new(modules: &Bound<'py, PyDict>, target: Option<usize>) -> PyResult<Self> {
        let array = modules.get_item("numpy")?.and_then(|numpy| numpy.getattr("ndarray").ok());
        Ok(Self {
            py: modules.py(),
            nodes: Vec::new(),
            roots: FxHashMap::default(),
            graphs: FxHashMap::default(),
            target: target.map(|address| Target { address, ..Target::default() }),
            seen: FxHashSet::default(),
            waiting: Some(FxHashMap::default()),
            followed: 0,
            followed_natively: 0,
            array: array.and_then(|class| {
                let fields = [class.getattr("base").ok()?, class.getattr("nbytes").ok()?];
                Some((class.unbind(), fields))
            }),
            reader: Graphs::default(),
            _guard: CensusGuard::new(),
        })
    }

    pub(super) fn has_seen(&self, object: &Bound<'py, PyAny>) -> bool {
        self.seen.contains(&address(object))
    }

    /// Says whether the object is new to the walk.
    pub(super) fn add_root(&mut self, object: &Bound<'py, PyAny>, root: Option<Holder>) -> bool {
        if let Some(target) = &mut self.target {
            target.names.extend(root.clone().map(|root| (address(object), root)));
            if address(object) == target.address {
                return false;
            }
        }
        let index = self.nodes.len();
        let is_new = self.add(object, index, None);
        self.roots.extend(root.filter(|_| is_new).map(|root| (index, root)));
        is_new
    }

    /// Goes on through the classes, modules and globals that no root has named.
    pub(super) fn follow_what_waits(&mut self) {
        let mut waiting: Vec<_> = self.waiting.take().unwrap_or_default().into_values().collect();
        waiting.sort_by_key(|&(_, parent)| parent);
        for (object, parent) in waiting {
            self.add(&object, parent, None);
        }
        self.follow_python_references();
    }

    /// What Python code refers to directly is always found first.
    pub(super) fn follow_native_references(&mut self) {
        loop {
            self.follow_python_references();
            let index = self.followed_natively;
            let Some(node) = self.nodes.get(index) else { return };
            self.followed_natively += 1;
            if let Some(graph_node) = node.graph_node.clone() {
                for saved in self.reader.saved_by(&graph_node).unwrap_or_default() {
                    self.add(&saved, index, Some(Via::Graph));
                }
                for next in graph_node.next() {
                    self.add_graph_node(next, index);
                }
            } else if is_a(&node.object, &host(self.py).tensor) {
                self.follow_tensor(index, &node.object.clone());
            } else if let Some(base) = self.array_base(&node.object) {
                self.add(&base, index, Some(Via::NumPy));
            }
        }
    }

    pub(super) fn follow_python_references(&mut self) {
        while let Some(node) = self.nodes.get(self.followed) {
            let (object, parent) = (node.object.clone(), self.followed);
            let class = object.get_type_ptr() as usize;
            let namespaces =
                object.cast::<PyFunction>().ok().map(namespaces_of).unwrap_or_default();
            let mut follow = |referent: &Bound<'py, PyAny>| {
                let it = address(referent);
                let leads_everywhere = it == class
                    || namespaces.contains(&it)
                    || referent.is_instance_of::<PyModule>();
                match &mut self.waiting {
                    Some(waiting) if leads_everywhere => {
                        waiting.entry(it).or_insert_with(|| (referent.clone(), parent));
                    }
                    _ => _ = self.add(referent, parent, None),
                }
            };
            if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
                // These show their items backwards, and the last one reached stands for the newest.
                let mut items = Vec::new();
                each_referent(&object, |it| items.extend(may_hold(it).then(|| it.clone())));
                items.iter().rev().for_each(follow);
            } else {
                each_referent(&object, &mut follow);
            }
            self.followed += 1;
        }
    }

    fn follow_tensor(&mut self, index: usize, object: &Bound<'py, PyAny>) {
        let Some(facts) = host::facts(object) else { return };
        for (related, via) in [(facts.base, Via::View), (grad_of(object, &facts), Via::Grad)] {
            if let Some(related) = related.and_then(|it| to_python(self.py, it).ok()) {
                self.add(&related, index, Some(via));
            }
        }
        if let Some(node) = GraphNode::of(object) {
            self.add_graph_node(node, index);
        }
    }

    fn array_base(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        self.array_field(object, 0)
    }

    pub(super) fn is_array(&self, object: &Bound<'py, PyAny>) -> bool {
        self.array.as_ref().is_some_and(|(class, _)| is_a(object, class))
    }

    /// `None` unless the node is an array whose data is its own.
    pub(super) fn owned_array_bytes(&self, node: usize) -> Option<usize> {
        let object = &self.nodes[node].object;
        self.array_base(object).filter(|base| base.is_none())?;
        self.array_field(object, 1)?.extract().ok()
    }

    fn array_field(&self, object: &Bound<'py, PyAny>, field: usize) -> Option<Bound<'py, PyAny>> {
        let (_, fields) = self.array.as_ref().filter(|_| self.is_array(object))?;
        fields[field].call_method1(interned!(self.py, "__get__"), (object,)).ok()
    }

    /// A node that Python code has a name for was seen as a plain object, so it is keyed apart.
    fn add_graph_node(&mut self, node: GraphNode<'py>, parent: usize) {
        let (facts, object, anchor) =
            (node.edge.facts(), node.object.clone(), self.nodes[parent].anchor);
        let cast = || (class_name(&object) == "ToCopyBackward0").then_some(facts.id);
        let graph = self.graphs.entry(anchor).or_default();
        graph.uses.extend(facts.leaf().or_else(cast));
        if self.seen.insert(address(&object) + 1) {
            self.seen.insert(address(&object));
            graph.nodes += 1;
            graph.starts_at_a_gradient |= self.nodes[parent].link == Some(Via::Grad);
            let (sequence, via) =
                (facts.leaf().is_none().then_some(facts.sequence), Some(Via::Graph));
            let graph_node = Some(node);
            self.nodes.push(Node { object, parent, link: via, anchor, via, sequence, graph_node });
        }
    }

    fn add(&mut self, object: &Bound<'py, PyAny>, parent: usize, link: Option<Via>) -> bool {
        let is_array = || self.array.as_ref().is_some_and(|(class, _)| is_a(object, class));
        let target = self.target.as_mut().filter(|target| target.address == address(object));
        if target.is_none()
            && !((can_refer(object) || is_array()) && self.seen.insert(address(object)))
        {
            return false;
        }
        let above = self.nodes.get(parent);
        let (via, sequence) =
            (link.max(above.and_then(|it| it.via)), above.and_then(|it| it.sequence));
        let anchor = above.filter(|_| via.is_some()).map_or(self.nodes.len(), |it| it.anchor);
        let node =
            Node { object: object.clone(), parent, link, anchor, via, sequence, graph_node: None };
        target.map_or(&mut self.nodes, |target| &mut target.arrivals).push(node);
        true
    }

    /// The node, then each one above it.
    pub(super) fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> {
        let parent = |&node: &usize| Some(self.nodes[node].parent).filter(|&it| it != node);
        std::iter::successors(Some(node), parent)
    }
}

/// Spares a copy of each long list of numbers or text.
fn may_hold(object: &Bound<'_, PyAny>) -> bool {
    !(object.is_exact_instance_of::<PyFloat>()
        || object.is_exact_instance_of::<PyInt>()
        || object.is_exact_instance_of::<PyString>())
}

/// A walk lets other threads run while it frees tensors. Until it has ended, it keeps theirs alive,
/// and their own walks would take those for survivors.
pub(super) fn wait_for_other_walks(py: Python<'_>) {
    let (deadline, _parking) = (Instant::now() + CensusGuard::PATIENCE, ParkOnExit::new());
    while CensusGuard::is_elsewhere() && py.detach(|| CensusGuard::wait_until(deadline)) {}
}
