//! Finds how one object on a path leads to the next, without running any of the user's code.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrame, PyInt, PyList, PyString, PyTuple};
use torcharena_core::leaks::Via;
use torcharena_core::thresholds::LONGEST_KEY;

use super::walk::Walk;
use crate::cpython::{
    address, class_name, each_referent, fields, finished_frame, instance_dict, is_a,
    suspended_frame,
};
use crate::host::{Access, Step, host, is_container};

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

/// What leads from a node's parent to it. It is empty where Python's syntax skips the node.
pub(super) fn steps_to(walk: &Walk, index: usize) -> Vec<Step> {
    let node = &walk.nodes[index];
    let above = &walk.nodes[node.parent];
    match node.link {
        None => python_steps(walk, index),
        Some(Via::View) => attribute("_base"),
        Some(Via::NumPy) => attribute("base"),
        Some(Via::Grad) => attribute("grad"),
        Some(Via::Graph) if above.graph_node.is_none() => attribute("grad_fn"),
        Some(Via::Graph) if node.graph_node.is_some() => Vec::new(),
        Some(Via::Graph) => {
            vec![(Access::Hidden, format!("saved by {}", type_name(&above.object)))]
        }
    }
}

pub(super) fn attribute(name: &str) -> Vec<Step> {
    vec![(Access::Attribute, name.into())]
}

pub(super) fn item(key: impl ToString) -> Vec<Step> {
    vec![(Access::Item, key.to_string())]
}

fn python_steps(walk: &Walk, node: usize) -> Vec<Step> {
    let above = walk.nodes[node].parent;
    let (parent, child) = (&walk.nodes[above].object, &walk.nodes[node].object);
    if namespace_owner(walk, node).is_some()
        || (child.is_instance_of::<PyDict>() && is_registry(walk, node))
    {
        return Vec::new();
    }
    if let Some(key) = parent.cast::<PyDict>().ok().and_then(|dict| key_of(dict, child)) {
        let is_attribute = namespace_owner(walk, above).is_some() || is_registry(walk, above);
        return match text(&key) {
            Some(name) if is_attribute && name.parse::<usize>().is_ok() => item(name),
            Some(name) if is_attribute => attribute(&name),
            _ => item(literal(&key)),
        };
    }
    if let Some(index) = position(parent, child) {
        return item(index);
    }
    if let Some(name) = attribute_name(parent, child) {
        return attribute(&name);
    }
    match fields(parent).iter().find(|field| field.holds(child)) {
        Some(field) => attribute(&field.name.to_string_lossy()),
        None => special_steps(parent, child),
    }
}

fn attribute_name(owner: &Bound<'_, PyAny>, value: &Bound<'_, PyAny>) -> Option<String> {
    text(&key_of(&instance_dict(owner)?, value)?)
}

/// Whether it is a module's `_parameters`, `_buffers` or `_modules`, whose keys read as attributes.
fn is_registry(walk: &Walk, node: usize) -> bool {
    let node = &walk.nodes[node];
    let owner = &walk.nodes[namespace_owner(walk, node.parent).unwrap_or(node.parent)].object;
    is_a(owner, &host(owner.py()).module)
        && attribute_name(owner, &node.object)
            .is_some_and(|name| ["_parameters", "_buffers", "_modules"].contains(&&*name))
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

fn special_steps(parent: &Bound<'_, PyAny>, child: &Bound<'_, PyAny>) -> Vec<Step> {
    let frame = match parent.cast::<PyFrame>() {
        Ok(frame) => finished_frame(frame).map(|frame| (Vec::new(), frame)),
        Err(_) => suspended_frame(parent).map(|(name, frame)| (attribute(name), frame)),
    };
    if let Some((to_frame, frame)) = frame
        && let Some(local) = frame.variables.iter().find(|local| local.object.is(child))
    {
        return [to_frame, attribute("f_locals"), item(format!("'{}'", local.name))].concat();
    }
    match (&*type_name(parent), &*type_name(child)) {
        _ if parent.get_type_ptr() as usize == address(child) => attribute("__class__"),
        ("traceback", "traceback") => attribute("tb_next"),
        (_, "traceback") => attribute("__traceback__"),
        ("frame", "frame") => attribute("f_back"),
        ("cell", _) => attribute("cell_contents"),
        ("function", "tuple") => attribute("__defaults__"),
        ("contextvars.Context", _) => item("..."),
        // The tree in which a context keeps its variables.
        (tree, _) if tree.starts_with("hamt") => Vec::new(),
        _ if is_container(parent) => item("..."),
        (class, _) => vec![(Access::Hidden, class.into())],
    }
}

fn key_of<'py>(dict: &Bound<'py, PyDict>, value: &Bound<'_, PyAny>) -> Option<Bound<'py, PyAny>> {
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
