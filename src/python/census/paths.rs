//! Writes the path to an object as Python would, without running any of the user's code.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;

use super::walk::Walk;
use crate::python::cpython::{fields, finished_frame, instance_dict, is_a};
use crate::python::host::{host, is_container};

/// Beyond this depth, as in a linked list, paths count as alike and their middle is left out.
const DEEPEST: usize = 16;
/// A namespace with more names than this is a collection.
const MOST_ATTRIBUTES: usize = 64;
const LONGEST_KEY: usize = 60;

pub(super) struct Paths<'a, 'py> {
    walk: &'a Walk<'py>,
    /// By node: its pattern and its depth.
    known: FxHashMap<usize, (usize, usize)>,
    patterns: FxHashMap<(usize, String), usize>,
}

impl<'a, 'py> Paths<'a, 'py> {
    pub(super) fn new(walk: &'a Walk<'py>) -> Self {
        Self { walk, known: FxHashMap::default(), patterns: FxHashMap::default() }
    }

    /// Equal for paths that differ only in indices and keys.
    pub(super) fn pattern(&mut self, node: usize) -> usize {
        let unknown: Vec<_> =
            self.ancestry(node).take_while(|it| !self.known.contains_key(it)).collect();
        for &node in unknown.iter().rev() {
            let parent = self.walk.nodes[node].parent;
            let (above, depth) = self.known.get(&parent).copied().unwrap_or((0, 0));
            let step = if parent == node {
                self.walk.root_names.get(&node).cloned().unwrap_or_default()
            } else if depth >= DEEPEST || self.namespace_owner(node).is_some() {
                // An instance may keep its attributes in a dictionary or inline.
                self.known.insert(node, (above, depth));
                continue;
            } else if self.is_collection(parent) {
                "[]".into()
            } else {
                self.step(node)
            };
            let next = self.patterns.len() + 1;
            self.known
                .insert(node, (*self.patterns.entry((above, step)).or_insert(next), depth + 1));
        }
        self.known[&node].0
    }

    /// `None` if only native code holds the object.
    pub(super) fn path(&self, node: usize) -> Option<String> {
        let mut nodes: Vec<_> = self.ancestry(node).collect();
        let mut path = self.walk.root_names.get(&nodes.pop()?)?.clone();
        for (depth, &node) in nodes.iter().rev().enumerate() {
            if depth < DEEPEST || nodes.len() - depth <= DEEPEST / 2 {
                path += &self.step(node);
            } else if depth == DEEPEST {
                path += "...";
            }
        }
        Some(path)
    }

    /// Whether the path runs through a deque with a `maxlen`, which stops growing by itself.
    pub(super) fn is_bounded(&self, node: usize) -> bool {
        self.ancestry(node).any(|node| {
            let object = &self.walk.nodes[node].object;
            let deque = &host(object.py()).deque;
            let limit =
                || deque.bind(object.py()).getattr("maxlen")?.call_method1("__get__", (object,));
            is_a(object, deque) && limit().is_ok_and(|limit| !limit.is_none())
        })
    }

    /// The node, then each one above it.
    fn ancestry(&self, node: usize) -> impl Iterator<Item = usize> + use<'a, 'py> {
        let nodes = &self.walk.nodes;
        std::iter::successors(Some(node), |&node| Some(nodes[node].parent).filter(|&it| it != node))
    }

    fn is_collection(&self, node: usize) -> bool {
        let object = &self.walk.nodes[node].object;
        match self.namespace_owner(node) {
            Some(_) => object.len().is_ok_and(|len| len > MOST_ATTRIBUTES),
            None => is_container(object),
        }
    }

    /// The object whose `__dict__` this node is.
    fn namespace_owner(&self, node: usize) -> Option<usize> {
        let node = &self.walk.nodes[node];
        let owner = &self.walk.nodes[node.parent].object;
        let is_its =
            node.object.is_exact_instance_of::<PyDict>() && instance_dict(owner)?.is(&node.object);
        is_its.then_some(node.parent)
    }

    /// Whether it is a module's `_parameters`, `_buffers` or `_modules`, whose keys read as attributes.
    fn is_registry(&self, node: usize) -> bool {
        let node = &self.walk.nodes[node];
        let owner =
            &self.walk.nodes[self.namespace_owner(node.parent).unwrap_or(node.parent)].object;
        let name = instance_dict(owner).and_then(|names| key_of(&names, &node.object));
        is_a(owner, &host(owner.py()).module)
            && name
                .and_then(|it| text(&it))
                .is_some_and(|it| ["_parameters", "_buffers", "_modules"].contains(&&*it))
    }

    /// What leads from a node's parent to it.
    fn step(&self, node: usize) -> String {
        let above = self.walk.nodes[node].parent;
        let (parent, child) = (&self.walk.nodes[above].object, &self.walk.nodes[node].object);
        if self.namespace_owner(node).is_some()
            || (child.is_instance_of::<PyDict>() && self.is_registry(node))
        {
            return String::new();
        }
        if let Some(key) = parent.cast::<PyDict>().ok().and_then(|dict| key_of(dict, child)) {
            let is_attribute = self.namespace_owner(above).is_some() || self.is_registry(above);
            return match text(&key) {
                Some(name) if is_attribute && name.parse::<usize>().is_ok() => format!("[{name}]"),
                Some(name) if is_attribute => format!(".{name}"),
                _ => format!("[{}]", literal(&key)),
            };
        }
        let index = if let Ok(list) = parent.cast::<PyList>() {
            list.iter().position(|item| item.is(child))
        } else if let Ok(tuple) = parent.cast::<PyTuple>() {
            tuple.iter().position(|item| item.is(child))
        } else if is_a(parent, &host(parent.py()).deque) {
            let items =
                host(parent.py()).deque.bind(parent.py()).call_method1("__iter__", (parent,));
            items
                .and_then(|it| it.try_iter())
                .ok()
                .and_then(|it| it.flatten().position(|it| it.is(child)))
        } else {
            None
        };
        if let Some(index) = index {
            return format!("[{index}]");
        }
        let attribute = instance_dict(parent).and_then(|names| text(&key_of(&names, child)?));
        let member = || {
            Some(fields(parent).iter().find(|it| it.holds(child))?.name.to_string_lossy().into())
        };
        match attribute.or_else(member) {
            Some(name) => format!(".{name}"),
            None => special_step(parent, child),
        }
    }
}

fn special_step(parent: &Bound<'_, PyAny>, child: &Bound<'_, PyAny>) -> String {
    if let Some(frame) = parent.cast::<PyFrame>().ok().and_then(finished_frame)
        && let Some((name, _)) = frame.variables.iter().find(|(_, object)| object.is(child))
    {
        return format!(".f_locals['{name}']");
    }
    let class = |object: &Bound<'_, PyAny>| {
        object.get_type().name().map(|it| it.to_string()).unwrap_or_default()
    };
    match (class(parent).as_str(), class(child).as_str()) {
        ("traceback", "traceback") => ".tb_next".into(),
        (_, "traceback") => ".__traceback__".into(),
        ("frame", "frame") => ".f_back".into(),
        ("cell", _) => ".cell_contents".into(),
        _ if is_container(parent) => "[...]".into(),
        (_, child) => format!(".<{child}>"),
    }
}

fn key_of<'py>(dict: &Bound<'py, PyDict>, value: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    dict.iter().find(|(_, item)| item.is(value)).map(|(key, _)| key)
}

fn text(key: &Bound<'_, PyAny>) -> Option<String> {
    Some(key.cast_exact::<PyString>().ok()?.to_string_lossy().into_owned())
}

/// Only the `repr` of a plain string or integer is known not to be the user's.
fn literal(key: &Bound<'_, PyAny>) -> String {
    let is_plain = key.is_exact_instance_of::<PyString>() || key.is_exact_instance_of::<PyInt>();
    let shown = is_plain.then(|| key.repr().ok()).flatten().map(|it| it.to_string());
    shown.filter(|shown| shown.len() <= LONGEST_KEY).unwrap_or_else(|| "...".into())
}
