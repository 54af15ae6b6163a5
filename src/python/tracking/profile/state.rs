//! Goes through the training state of live modules and optimizers.

use std::slice;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use rustc_hash::FxHashMap;

use super::modules::Named;
use crate::profile::{ModuleName, Role};
use crate::python::cpython::{address, is_a, is_being_changed};
use crate::python::host::{self, host};
use crate::python::reach::backward::grad_of;
use crate::python::reach::{Reach, attribute_dict, search, training};
use crate::sys::tensor::Facts;

static PARAMETER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

pub(super) fn prepare(py: Python<'_>) -> PyResult<()> {
    PARAMETER.import(py, "torch.nn", "Parameter").map(drop)
}

pub(super) fn is_parameter(object: &Bound<'_, PyAny>) -> bool {
    PARAMETER.get(object.py()).is_some_and(|class| is_a(object, class))
}

/// Each tensor comes with the module of the parameter that it belongs to.
pub(super) fn each(
    py: Python<'_>,
    modules: &[Named<'_>],
    mut visit: impl FnMut(&Facts, Role, Option<&ModuleName>),
) {
    let mut owners = FxHashMap::default();
    for (module, name) in modules {
        for (field, role) in [("_parameters", Role::Parameter), ("_buffers", Role::Buffer)] {
            for tensor in attribute_dict(module, field).iter().flat_map(|dict| dict.values()) {
                // Tied weights belong to their first module.
                let name = *owners.entry(address(&tensor)).or_insert(name);
                let Some(facts) = steady_facts(&tensor) else { continue };
                visit(&facts, role, Some(name));
                if let Some(grad) = grad_of(&tensor, &facts) {
                    visit(&grad.facts(), Role::Gradient, Some(name));
                }
            }
        }
    }
    let optimizers = training::instances(py, slice::from_ref(&host(py).optimizer));
    let states = optimizers.iter().flatten().filter_map(|it| attribute_dict(it, "state"));
    for (parameter, state) in states.flatten() {
        let name = owners.get(&address(&parameter)).copied();
        for tensor in &search(&state, Reach::Strict).tensors {
            steady_facts(tensor).inspect(|facts| visit(facts, Role::Optimizer, name));
        }
    }
}

/// `None` for what is no tensor, and while another thread may be replacing its storage.
pub(crate) fn steady_facts<'a>(object: &'a Bound<'_, PyAny>) -> Option<Facts<'a>> {
    host::native(object)
        .filter(|_| !is_being_changed(object.py(), address(object)))
        .map(|it| it.facts())
}
