//! Writes one step of a path as Python would, without running any of the user's code.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyInt, PyList, PyString, PyTuple};

use super::walk::Walk;
use crate::leaks::Via;
use crate::python::cpython::{
    address, class_name, each_referent, fields, finished_frame, instance_dict, is_a,
    suspended_frame,
};
use crate::python::host::{host, is_container};

const LONGEST_KEY: usize = 60;

/// The name by which a user knows the object's class.
pub(super) fn type_name(object: &Bound<'_, PyAny>) -> String {
    match &*class_name(object) {
        "functools._lru_cache_wrapper" => "lru_cache",
        "_thread._local" => "threading.local",
        "_contextvars.Context" => "contextvars.Context",
        name => name,
    }
    .into()
}

/// The object whose `__dict__` this node is.
pub(super) fn namespace_owner(walk: &Walk, node: usize) -> Option<usize> {
    let node = &walk.nodes[node];
    let owner = &walk.nodes[node.parent].object;
    let is_its =
        node.object.is_exact_instance_of::<PyDict>() && instance_dict(owner)?.is(&node.object);
    is_its.then_some(node.parent)
}

/// What leads from a node's parent to it.
pub(super) fn step(walk: &Walk, index: usize) -> String {
    let node = &walk.nodes[index];
    let above = &walk.nodes[node.parent];
    match node.link {
        None => python_step(walk, index),
        Some(Via::View) => "._base".into(),
        Some(Via::NumPy) => ".base".into(),
        Some(Via::Grad) => ".grad".into(),
        Some(Via::Graph) if above.graph_node.is_none() => ".grad_fn".into(),
        Some(Via::Graph) if node.graph_node.is_some() => String::new(),
        Some(Via::Graph) => format!(".<saved by {}>", type_name(&above.object)),
    }
}

fn python_step(walk: &Walk, node: usize) -> String {
    let above = walk.nodes[node].parent;
    let (parent, child) = (&walk.nodes[above].object, &walk.nodes[node].object);
    if namespace_owner(walk, node).is_some()
        || (child.is_instance_of::<PyDict>() && is_registry(walk, node))
    {
        return String::new();
    }
    if let Some(key) = parent.cast::<PyDict>().ok().and_then(|dict| key_of(dict, child)) {
        let is_attribute = namespace_owner(walk, above).is_some() || is_registry(walk, above);
        return match text(&key) {
            Some(name) if is_attribute && name.parse::<usize>().is_ok() => format!("[{name}]"),
            Some(name) if is_attribute => format!(".{name}"),
            _ => format!("[{}]", literal(&key)),
        };
    }
    if let Some(index) = position(parent, child) {
        return format!("[{index}]");
    }
    let attribute = instance_dict(parent).and_then(|names| text(&key_of(&names, child)?));
    let member =
        || Some(fields(parent).iter().find(|it| it.holds(child))?.name.to_string_lossy().into());
    match attribute.or_else(member) {
        Some(name) => format!(".{name}"),
        None => special_step(parent, child),
    }
}

/// Whether it is a module's `_parameters`, `_buffers` or `_modules`, whose keys read as attributes.
fn is_registry(walk: &Walk, node: usize) -> bool {
    let node = &walk.nodes[node];
    let owner = &walk.nodes[namespace_owner(walk, node.parent).unwrap_or(node.parent)].object;
    is_a(owner, &host(owner.py()).module)
        && instance_dict(owner)
            .and_then(|names| text(&key_of(&names, &node.object)?))
            .is_some_and(|it| ["_parameters", "_buffers", "_modules"].contains(&&*it))
}

fn position(sequence: &Bound<'_, PyAny>, child: &Bound<'_, PyAny>) -> Option<usize> {
    // One that native code is still filling has null items, which the collector's view leaves out.
    let is_whole = |length: usize| {
        let mut items = 0;
        each_referent(sequence, |_| items += 1);
        items >= length
    };
    if let Ok(list) = sequence.cast::<PyList>() {
        is_whole(list.len()).then(|| list.iter().position(|item| item.is(child)))?
    } else if let Ok(tuple) = sequence.cast::<PyTuple>() {
        is_whole(tuple.len()).then(|| tuple.iter().position(|item| item.is(child)))?
    } else {
        let deque = &host(sequence.py()).deque;
        let items = is_a(sequence, deque)
            .then(|| deque.bind(sequence.py()).call_method1("__iter__", (sequence,)))?;
        items.ok()?.try_iter().ok()?.flatten().position(|it| it.is(child))
    }
}

fn special_step(parent: &Bound<'_, PyAny>, child: &Bound<'_, PyAny>) -> String {
    let finished = parent.cast::<PyFrame>().ok().and_then(finished_frame).map(|it| ("", it));
    if let Some((attribute, frame)) = finished.or_else(|| suspended_frame(parent))
        && let Some(local) = frame.variables.iter().find(|local| local.object.is(child))
    {
        let dot = if attribute.is_empty() { "" } else { "." };
        return format!("{dot}{attribute}.f_locals['{}']", local.name);
    }
    match (&*type_name(parent), &*type_name(child)) {
        _ if parent.get_type_ptr() as usize == address(child) => ".__class__".into(),
        ("traceback", "traceback") => ".tb_next".into(),
        (_, "traceback") => ".__traceback__".into(),
        ("frame", "frame") => ".f_back".into(),
        ("cell", _) => ".cell_contents".into(),
        ("function", "tuple") => ".__defaults__".into(),
        ("contextvars.Context", _) => "[...]".into(),
        // The tree in which a context keeps its variables.
        (tree, _) if tree.starts_with("hamt") => String::new(),
        _ if is_container(parent) => "[...]".into(),
        (parent, _) => format!(".<{parent}>"),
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
