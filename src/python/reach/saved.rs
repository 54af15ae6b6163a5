//! What an autograd graph holds, as Python objects. No unpack hook runs.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyFunction, PyModule, PyString, PyTuple, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::python::cpython::{address, can_refer, each_referent, is_a};
use crate::python::host::{self, host};

pub(crate) struct Graphs<'py> {
    /// `TensorBase.grad_fn`, which no subclass can override.
    grad_fn: Bound<'py, PyAny>,
    no_overrides: Bound<'py, PyAny>,
    saved_names: FxHashMap<usize, Vec<Bound<'py, PyString>>>,
}

impl<'py> Graphs<'py> {
    pub(crate) fn new(py: Python<'py>) -> PyResult<Self> {
        let native = py.import("torch._C")?;
        let grad_fn = native.getattr("TensorBase")?.getattr("grad_fn")?;
        let no_overrides = native.call_method0("DisableTorchFunction")?;
        no_overrides.call_method0("__enter__")?;
        Ok(Self { grad_fn, no_overrides, saved_names: FxHashMap::default() })
    }

    pub(crate) fn node_of(&self, tensor: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
        host::native(tensor).filter(|tensor| tensor.facts().has_graph)?;
        self.grad_fn.call_method1(intern!(tensor.py(), "__get__"), (tensor,)).ok()
    }

    pub(crate) fn next_nodes(&self, node: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
        let edges = node.getattr(intern!(node.py(), "next_functions")).and_then(|it| it.extract());
        let edges: Vec<(Option<Bound<PyAny>>, usize)> = edges.unwrap_or_default();
        edges.into_iter().filter_map(|(next, _)| next).collect()
    }

    /// Saved tensors, what pack hooks made of them, the hooks, and a leaf node's tensor.
    pub(crate) fn saved_by(&mut self, node: &Bound<'py, PyAny>) -> Vec<Bound<'py, PyAny>> {
        let (py, class) = (node.py(), node.get_type());
        let names = self.saved_names.entry(address(&class)).or_insert_with(|| {
            let names =
                class.dir().into_iter().flatten().filter_map(|it| it.cast_into::<PyString>().ok());
            names
                .filter(|it| {
                    it.to_str().is_ok_and(|it| it.starts_with("_raw_saved_") || it == "variable")
                })
                .collect()
        });
        let mut found = Vec::new();
        // A getter raises once backward has freed what it saved.
        for saved in names.iter().filter_map(|name| node.getattr(name).ok()) {
            if host::native(&saved).is_some() {
                found.push(saved);
                continue;
            }
            let all = saved
                .cast::<PyTuple>()
                .map_or_else(|_| vec![saved.clone()], |it| it.iter().collect());
            let parts = [intern!(py, "data"), intern!(py, "unpack_hook")];
            found.extend(
                all.iter().flat_map(|saved| parts.map(|part| saved.getattr(part).ok())).flatten(),
            );
        }
        found.retain(can_refer);
        found
    }

    /// The addresses of the tensors that backward passes from `roots` may need, among them those
    /// that only Python objects hold, such as the random state of a checkpoint.
    pub(crate) fn needs(&mut self, roots: &[Bound<'py, PyAny>]) -> FxHashSet<usize> {
        let mut work: Vec<_> =
            roots.iter().filter_map(|it| Some((self.node_of(it)?, true))).collect();
        let (mut seen, mut alive) = (FxHashSet::default(), Vec::new());
        while let Some((object, is_node)) = work.pop() {
            let py = object.py();
            let leads_everywhere = object.is_instance_of::<PyType>()
                || object.is_instance_of::<PyModule>()
                || is_a(&object, &host(py).module);
            if leads_everywhere || !seen.insert((address(&object), is_node)) {
                continue;
            }
            if is_node {
                work.extend(self.next_nodes(&object).into_iter().map(|next| (next, true)));
                work.extend(self.saved_by(&object).into_iter().map(|saved| (saved, false)));
            }
            if object.is_instance_of::<PyFunction>() {
                let parts = ["__closure__", "__defaults__"].map(|part| object.getattr(part).ok());
                work.extend(parts.into_iter().flatten().map(|part| (part, false)));
            } else {
                each_referent(&object, |it| {
                    work.extend(can_refer(it).then(|| (it.clone(), false)))
                });
            }
            // An address identifies an object only while it lives.
            alive.push(object);
        }
        alive.iter().filter(|object| host::native(object).is_some()).map(address).collect()
    }
}

impl Drop for Graphs<'_> {
    fn drop(&mut self) {
        drop(self.no_overrides.call_method1("__exit__", ((), (), ())));
    }
}
