//! Which parts of an object that is closing something outside it refers to, and what that is.

use pyo3::prelude::*;
use pyo3::types::PyType;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::thresholds::FEW_HANDLES;
use torcharena_torch::tensor::Facts;

use super::named::{self, Names};
use super::registry;
use crate::cpython::{CollectorPaused, address, can_refer, each_referent, reference_count};
use crate::host;
use crate::reach::backward::grad_of;
use crate::reach::{Found, Reach, attribute_dict, search};

pub(super) struct Outside<'py> {
    /// Buffers, tensor attributes and layers with nothing to learn, that a cache, a global or
    /// another object shares. Other models may be made from them, so they are not the closing one's
    /// to release.
    pub(super) stored: FxHashSet<usize>,
    /// The optimizers that have a part, if it is certain that nothing else but variables has one.
    pub(super) only_optimizers: Option<Vec<Bound<'py, PyAny>>>,
}

impl<'py> Outside<'py> {
    /// The caller has one reference to `root` beside those in `found`. A shared value may close on
    /// any thread, so that thread's variables say nothing of who means it to go.
    pub(super) fn of(root: &Bound<'py, PyAny>, found: &Found<'py>, is_shared: bool) -> Self {
        let (py, _paused) = (root.py(), CollectorPaused::new(root.py()));
        let mut references = outside_references(root, found);
        let mut unlearned = unlearned_tensors(found);
        let layers = unlearned_layers(root, found, &references, &unlearned);
        unlearned.extend(layers.keys());
        let is_unlearned = |part: &usize| unlearned.contains(part);
        let wants_names = references.keys().any(|part| !is_shared && is_unlearned(part))
            || (!references.is_empty() && registry::container_count(py) > FEW_HANDLES);
        let Names { by_locals, by_any, optimizers } =
            if wants_names { named::count(py, &references) } else { Names::default() };
        let exceeds = |counts: &FxHashMap<usize, usize>, part: &usize, outside: &usize| {
            *outside > counts.get(part).copied().unwrap_or(0)
        };
        let is_stored = |part: &usize, outside: &mut usize| {
            is_unlearned(part) && (is_shared || exceeds(&by_locals, part, outside))
        };
        let mut stored: FxHashSet<_> = references.extract_if(is_stored).map(|it| it.0).collect();
        for (layer, parts) in layers {
            stored.extend(stored.contains(&layer).then_some(parts).into_iter().flatten());
        }
        let is_certain = !references.iter().any(|(part, outside)| exceeds(&by_any, part, outside));
        Self { stored, only_optimizers: is_certain.then_some(optimizers) }
    }
}

/// For each tensor and module that has any: the references to it from outside `root`.
fn outside_references(root: &Bound<'_, PyAny>, found: &Found) -> FxHashMap<usize, usize> {
    let parts = || found.tensors.iter().chain(&found.modules);
    // By object: how many of its references have yet to be found inside `root`.
    let mut missing = FxHashMap::<usize, usize>::default();
    let mut count = |object: &Bound<'_, PyAny>, references: usize| {
        let left = missing.entry(address(object)).or_insert_with(|| reference_count(object));
        *left = left.saturating_sub(references);
        *left
    };
    count(root, 1);
    for part in parts() {
        let native = host::facts(part).map_or(0, |it| Facts::references_held_by(it.other_users()));
        count(part, 1 + native);
    }
    let mut entered: FxHashSet<_> = found.modules.iter().chain([root]).map(address).collect();
    let mut work = found.modules.clone();
    work.extend(found.modules.is_empty().then(|| root.clone()));
    while let Some(object) = work.pop() {
        each_referent(&object, |item| {
            // What something outside holds too is not entered, so its items count as held there.
            let is_inside =
                can_refer(item) && !item.is_instance_of::<PyType>() && count(item, 1) == 0;
            work.extend((is_inside && entered.insert(address(item))).then(|| item.clone()));
        });
    }
    let left = |part| Some((part, missing.get(&part).copied().filter(|&left| left > 0)?));
    parts().map(address).filter_map(left).collect()
}

/// The addresses of the modules' tensors that are neither parameters nor their gradients.
fn unlearned_tensors(found: &Found) -> FxHashSet<usize> {
    if found.modules.is_empty() {
        return FxHashSet::default();
    }
    let registered = found.modules.iter().filter_map(|it| attribute_dict(it, "_parameters"));
    let mut learned: FxHashSet<_> =
        registered.flat_map(|dict| dict.values()).map(|it| address(&it)).collect();
    for (tensor, facts) in found.tensors.iter().filter_map(|it| Some((it, host::facts(it)?))) {
        learned.extend(grad_of(tensor, &facts).and_then(|grad| grad.facts().python_object()));
    }
    found.tensors.iter().map(address).filter(|tensor| !learned.contains(tensor)).collect()
}

/// The parts of each layer that is referred to from outside, and has only `unlearned` tensors.
fn unlearned_layers(
    root: &Bound<'_, PyAny>,
    found: &Found,
    references: &FxHashMap<usize, usize>,
    unlearned: &FxHashSet<usize>,
) -> FxHashMap<usize, Vec<usize>> {
    let is_wanted = |it: &&Bound<'_, PyAny>| !it.is(root) && references.contains_key(&address(it));
    let parts = |layer| {
        let Found { tensors, modules, .. } = search(layer, Reach::Strict);
        let is_table =
            !tensors.is_empty() && tensors.iter().all(|it| unlearned.contains(&address(it)));
        is_table.then(|| (address(layer), tensors.iter().chain(&modules).map(address).collect()))
    };
    found.modules.iter().filter(is_wanted).filter_map(parts).collect()
}
