//! Walks the live objects breadth first, so that each object is reached by its shortest path.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashSet;

use crate::leaks::Via;
use crate::python::cpython::{address, can_refer, each_referent, is_a};
use crate::python::host::{self, host};
use crate::python::reach::backward::grad_of;
use crate::python::reach::{
    GraphNode, Graphs, Variable, globals_of_users_modules, named, variables,
};
use crate::sys::object::to_python;

pub(super) struct Node<'py> {
    pub(super) object: Bound<'py, PyAny>,
    /// A root is its own parent.
    pub(super) parent: usize,
    /// The last object on the path that Python code can refer to by itself.
    pub(super) anchor: usize,
    pub(super) via: Option<Via>,
    /// The sequence number of the autograd node that it is, or that saved it.
    pub(super) sequence: Option<u64>,
    graph_node: Option<GraphNode<'py>>,
}

pub(super) struct Walk<'py> {
    py: Python<'py>,
    pub(super) nodes: Vec<Node<'py>>,
    /// By node. A root without a name is held by native code.
    pub(super) root_names: rustc_hash::FxHashMap<usize, String>,
    seen: FxHashSet<usize>,
    /// How many nodes have had their Python references followed, and their native ones.
    followed: usize,
    followed_natively: usize,
    /// `numpy.ndarray` and its `base` descriptor.
    array: Option<(Py<PyAny>, Bound<'py, PyAny>)>,
    graphs: Graphs<'py>,
}

impl<'py> Walk<'py> {
    pub(super) fn from_variables(
        py: Python<'py>,
        globals: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Self> {
        let modules = py.import("sys")?.getattr("modules")?.cast_into::<PyDict>()?;
        let array = modules.get_item("numpy")?.and_then(|numpy| numpy.getattr("ndarray").ok());
        let array =
            array.and_then(|class| Some((class.clone().unbind(), class.getattr("base").ok()?)));
        let (nodes, root_names, seen) = Default::default();
        let graphs = Graphs::default();
        let mut walk =
            Self { py, nodes, root_names, seen, followed: 0, followed_natively: 0, array, graphs };

        let mut roots = variables(py)?;
        roots.extend(globals.map(|globals| named(globals, true)).unwrap_or_default());
        // A path through a module leads everywhere, so those are tried only after the user's names.
        let is_module = |it: &Variable| it.object.is_instance_of::<PyModule>();
        let (users, others): (Vec<_>, Vec<_>) =
            roots.into_iter().partition(|it| it.is_users && !is_module(it));
        for variables in [users, globals_of_users_modules(&modules), named(&modules, false), others]
        {
            for Variable { object, name, .. } in variables {
                if walk.add_root(&object) {
                    walk.root_names.insert(walk.nodes.len() - 1, name);
                }
            }
            walk.follow_python_references();
        }
        walk.follow_native_references();
        Ok(walk)
    }

    /// Says whether the object is new to the walk.
    pub(super) fn add_root(&mut self, object: &Bound<'py, PyAny>) -> bool {
        self.add(object, self.nodes.len(), None)
    }

    /// What Python code refers to directly is always found first.
    pub(super) fn follow_native_references(&mut self) {
        loop {
            self.follow_python_references();
            let index = self.followed_natively;
            let Some(node) = self.nodes.get(index) else { return };
            self.followed_natively += 1;
            if let Some(graph_node) = node.graph_node.clone() {
                for saved in self.graphs.saved_by(&graph_node).unwrap_or_default() {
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

    fn follow_python_references(&mut self) {
        while let Some(node) = self.nodes.get(self.followed) {
            let (object, parent) = (node.object.clone(), self.followed);
            each_referent(&object, |referent| _ = self.add(referent, parent, None));
            self.followed += 1;
        }
    }

    fn array_base(&self, object: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        let (_, base) = self.array.as_ref().filter(|(class, _)| is_a(object, class))?;
        base.call_method1(pyo3::intern!(self.py, "__get__"), (object,)).ok()
    }

    /// A node that Python code has a name for was seen as a plain object, so it is keyed apart.
    fn add_graph_node(&mut self, node: GraphNode<'py>, parent: usize) {
        if self.seen.insert(address(&node.object) + 1) {
            self.seen.insert(address(&node.object));
            let (facts, object) = (node.edge.facts(), node.object.clone());
            let sequence = facts.leaf().is_none().then_some(facts.sequence);
            let (anchor, via) = (self.nodes[parent].anchor, Some(Via::Graph));
            self.nodes.push(Node { object, parent, anchor, via, sequence, graph_node: Some(node) });
        }
    }

    fn add(&mut self, object: &Bound<'py, PyAny>, parent: usize, via: Option<Via>) -> bool {
        let is_array = || self.array.as_ref().is_some_and(|(class, _)| is_a(object, class));
        if !(can_refer(object) || is_array()) || !self.seen.insert(address(object)) {
            return false;
        }
        let above = self.nodes.get(parent);
        let (via, sequence) =
            (via.max(above.and_then(|it| it.via)), above.and_then(|it| it.sequence));
        let anchor = above.filter(|_| via.is_some()).map_or(self.nodes.len(), |it| it.anchor);
        self.nodes.push(Node {
            object: object.clone(),
            parent,
            anchor,
            via,
            sequence,
            graph_node: None,
        });
        true
    }
}
