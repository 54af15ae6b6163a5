//! Finds the tensors and handles in what the user passes. It runs none of the user's code.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyType};
use rustc_hash::FxHashSet;

use super::backward::grad_of;
use crate::cpython::{
    self, CollectorPaused, address, can_refer, class_name, each_referent, instance_dict, interned,
    is_a, namespaces_of,
};
use crate::host::{self, host, is_container};

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// For sparing: also the bases of views, the attributes of tensors, and all gradients.
    Generous,
    /// As `Generous`, and also what bound methods, partials and closures would call.
    Callees,
    /// For releasing: not an optimizer's parameters, nor a module that another only refers to.
    Strict,
}

const CALLERS: [&str; 3] = ["function", "method", "functools.partial"];

#[derive(Default)]
pub struct Found<'py> {
    pub tensors: Vec<Bound<'py, PyAny>>,
    pub handles: Vec<Bound<'py, PyAny>>,
    pub modules: Vec<Bound<'py, PyAny>>,
    pub storages: Vec<Bound<'py, PyAny>>,
}

impl<'py> Found<'py> {
    pub fn objects(&self) -> impl Iterator<Item = &Bound<'py, PyAny>> {
        self.tensors.iter().chain(&self.handles)
    }
}

pub fn search<'py>(root: &Bound<'py, PyAny>, reach: Reach) -> Found<'py> {
    search_all(root.py(), [root.clone()], reach)
}

pub fn search_all<'py>(
    py: Python<'py>,
    roots: impl IntoIterator<Item = Bound<'py, PyAny>>,
    reach: Reach,
) -> Found<'py> {
    let _paused = CollectorPaused::new(py);
    let host = host(py);
    let (mut found, mut seen) = (Found::default(), FxHashSet::default());
    // The flag says that the object was reached through a module's attributes.
    let mut work: Vec<_> = roots.into_iter().map(|root| (root, false)).collect();
    let is_strict = reach == Reach::Strict;
    while let Some((object, in_module)) = work.pop() {
        let is_module = is_a(&object, &host.module);
        if (is_module && in_module && is_strict) || !seen.insert((address(&object), in_module)) {
            continue;
        }
        let mut enter = |object: &Bound<'py, PyAny>, in_module| {
            each_referent(object, |item| {
                if can_refer(item) && !item.is_instance_of::<PyType>() {
                    work.push((item.clone(), in_module && is_strict));
                }
            });
        };
        if let Some(tensor) = host::native(&object) {
            let facts = tensor.facts();
            if !is_strict {
                enter(&object, false);
            }
            let grad = (in_module || !is_strict).then(|| grad_of(&object, &facts)).flatten();
            let related = grad.into_iter().chain(facts.base.filter(|_| !is_strict));
            work.extend(related.filter_map(|it| Some((host::existing_object(py, it)?, false))));
            if !seen.contains(&(address(&object), !in_module)) {
                found.tensors.push(object);
            }
        } else if is_a(&object, &host.handle) {
            found.handles.push(object);
        } else if is_a(&object, &host.storage) {
            found.storages.push(object);
        } else if is_strict && is_a(&object, &host.optimizer) {
            let state = attribute_dict(&object, "state");
            work.extend(state.iter().flat_map(|state| state.values()).map(|it| (it, false)));
        } else if is_module {
            enter(&object, true);
            work.extend(children_of(&object).map(|it| (it, false)));
            found.modules.push(object);
        } else if is_searchable(&object)
            || host.stateful.iter().any(|it| !is_strict && is_a(&object, it))
        {
            enter(&object, in_module);
        } else if reach == Reach::Callees && CALLERS.contains(&&*class_name(&object)) {
            // A function's globals lead everywhere.
            let globals = object.cast::<PyFunction>().ok().map(namespaces_of).unwrap_or_default();
            seen.extend(globals.map(|namespace| (namespace, false)));
            enter(&object, false);
        }
    }
    found
}

/// The dictionary of a module's submodules, or the module that a TorchScript wrapper stands for.
fn children_of<'py>(module: &Bound<'py, PyAny>) -> Option<Bound<'py, PyAny>> {
    let (py, attributes) = (module.py(), instance_dict(module)?);
    let get = |name| attributes.get_item(name).ok().flatten();
    let children =
        get(interned!(py, "_actual_script_module")).or_else(|| get(interned!(py, "_modules")))?;
    let scripted = (!children.is_instance_of::<PyDict>())
        .then(|| attribute_dict(&children, "_python_modules"));
    Some(scripted.flatten().map_or(children, Bound::into_any))
}

pub fn attribute_dict<'py>(object: &Bound<'py, PyAny>, name: &str) -> Option<Bound<'py, PyDict>> {
    instance_dict(object)?.get_item(name).ok()??.cast_into().ok()
}

fn is_searchable(object: &Bound<'_, PyAny>) -> bool {
    let py = object.py();
    let is_dataclass = || {
        let marker = interned!(py, "__dataclass_fields__");
        let declares = |class: Bound<'_, PyAny>| {
            instance_dict(&class).is_some_and(|it| it.contains(marker).unwrap_or(false))
        };
        object.get_type().mro().into_iter().any(declares)
    };
    is_container(object)
        || cpython::is_sequence_or_mapping(object)
        || host(py).other_containers.iter().any(|class| is_a(object, class))
        || is_dataclass()
}
