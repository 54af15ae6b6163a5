//! Finds the live modules, optimizers, schedulers and gradient scalers, and the state they hold.

use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefReference};
use rustc_hash::FxHashSet;

use super::search::{Reach, attribute_dict, search_all};
use super::variables::variables;
use crate::cpython::{
    Gil, OnAllocation, address, can_refer, class_tree, each_referent, hook_allocation,
    instance_dict, is_a,
};
use crate::host::{self, host};

struct Instances {
    weak: Vec<Py<PyWeakrefReference>>,
    prune_at: usize,
}

static INSTANCES: Gil<Instances> = Gil::new(Instances { weak: Vec::new(), prune_at: 0 });

/// The heap is scanned only when one of `classes` has a subclass that we have not hooked yet.
pub fn instances<'py>(py: Python<'py>, classes: &[Py<PyType>]) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let mut has_new_class = false;
    for class in classes {
        for class in class_tree(class.bind(py))? {
            // With TORCHARENA=off nothing is hooked, so the scan is never saved.
            has_new_class |= !host(py).enabled || hook_allocation::<Instances>(&class);
        }
    }
    if has_new_class {
        let weak = scan_heap(py)?
            .iter()
            .filter_map(|it| PyWeakrefReference::new(it).ok())
            .map(Bound::unbind)
            .collect();
        let old = std::mem::replace(&mut INSTANCES.write(py).weak, weak);
        drop(old);
    }
    Ok(known_instances(py, classes))
}

/// It never scans, and so lacks those of the classes that are new since the last scan.
pub fn known_instances<'py>(py: Python<'py>, classes: &[Py<PyType>]) -> Vec<Bound<'py, PyAny>> {
    let known = INSTANCES.read(py);
    let alive = known.weak.iter().filter_map(|weak| weak.bind(py).upgrade());
    alive.filter(|object| classes.iter().any(|class| is_a(object, class))).collect()
}

/// Follows references too, because `gc.get_objects` leaves out what `gc.freeze` has frozen.
fn scan_heap(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    let collector = py.import("gc")?;
    let mut objects: Vec<Bound<PyAny>> = collector.call_method0("get_objects")?.extract()?;
    // Some versions start with a few hundred frozen objects of their own.
    if collector.call_method0("get_freeze_count")?.extract::<usize>()? > 10_000 {
        objects.push(py.import("sys")?.getattr("modules")?);
        objects.extend(variables(py)?.into_iter().map(|variable| variable.object));
        let mut seen: FxHashSet<_> = objects.iter().map(address).collect();
        let mut next = 0;
        while let Some(object) = objects.get(next).cloned() {
            each_referent(&object, |item| {
                if can_refer(item) && seen.insert(address(item)) {
                    objects.push(item.clone());
                }
            });
            next += 1;
        }
    }
    objects.retain(is_stateful);
    Ok(objects)
}

impl OnAllocation for Instances {
    fn allocated(object: &Bound<'_, PyAny>) {
        let py = object.py();
        let Ok(weak) = PyWeakrefReference::new(object) else { return };
        let mut known = INSTANCES.write(py);
        known.weak.push(weak.unbind());
        if known.weak.len() >= known.prune_at {
            let all = std::mem::take(&mut known.weak).into_iter().map(|weak| weak.into_bound(py));
            known.weak = all.filter(|weak| weak.upgrade().is_some()).map(Bound::unbind).collect();
            known.prune_at = 2 * known.weak.len() + 64;
        }
    }
}

pub fn is_stateful(object: &Bound<'_, PyAny>) -> bool {
    host(object.py()).stateful.iter().any(|class| is_a(object, class))
}

/// The addresses of training state, leaving out what a module keeps in containers of its own:
/// a list that grows there is a leak.
pub fn declared_state<'py>(
    py: Python<'py>,
    owners: impl Iterator<Item = Bound<'py, PyAny>>,
) -> FxHashSet<usize> {
    let mut roots = Vec::new();
    for owner in owners {
        if is_a(&owner, &host(py).module) {
            let registered = ["_parameters", "_buffers"].map(|name| attribute_dict(&owner, name));
            let dicts = registered.into_iter().chain([instance_dict(&owner)]).flatten();
            roots.extend(
                dicts.flat_map(|dict| dict.values()).filter(|it| host::native(it).is_some()),
            );
        } else {
            roots.push(owner);
        }
    }
    search_all(py, roots, Reach::Generous).tensors.iter().map(address).collect()
}

/// What the optimizers keep for these parameters.
pub fn optimizer_state<'py>(
    py: Python<'py>,
    optimizers: &[Bound<'py, PyAny>],
    parameters: &[Bound<'py, PyAny>],
) -> Vec<Bound<'py, PyAny>> {
    let parameters: FxHashSet<_> = parameters.iter().map(address).collect();
    let entries = optimizers.iter().filter_map(|it| attribute_dict(it, "state")).flatten();
    let states: Vec<_> =
        entries.filter(|(key, _)| parameters.contains(&address(key))).map(|it| it.1).collect();
    search_all(py, states, Reach::Strict).tensors
}
