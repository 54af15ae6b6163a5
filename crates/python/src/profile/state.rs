//! Goes through the training state of live modules and optimizers.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_core::profile::{ModuleName, Role, Source};
use torcharena_torch::tensor::Facts;

use super::modules::{self, Named};
use crate::cpython::{CollectorPaused, address, instance_dict, is_a};
use crate::host::{self, SourceFacts, host};
use crate::reach::backward::grad_of;
use crate::reach::in_use::may_be_changing;
use crate::reach::{Reach, attribute_dict, search};

pub(super) fn is_parameter(object: &Bound<'_, PyAny>) -> bool {
    is_a(object, &host(object.py()).parameter)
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
    let optimizers = modules::instances(py, &host(py).optimizer);
    let states = optimizers.iter().filter_map(|it| attribute_dict(it, "state"));
    for (parameter, state) in states.flatten() {
        let name = owners.get(&address(&parameter)).copied();
        for tensor in &search(&state, Reach::Strict).tensors {
            steady_facts(tensor).inspect(|facts| visit(facts, Role::Optimizer, name));
        }
    }
}

/// The parameters and buffers of every module.
pub fn each_weight<'py>(
    py: Python<'py>,
    mut visit: impl FnMut(&Bound<'py, PyAny>, &Facts, SourceFacts),
) {
    let _paused = CollectorPaused::new(py);
    for (module, name) in modules::name_all(py) {
        for (field, role) in [("_parameters", Role::Parameter), ("_buffers", Role::Buffer)] {
            let source = Source { module: Some(name.clone()), role, ..Source::default() };
            for tensor in attribute_dict(&module, field).iter().flat_map(|dict| dict.values()) {
                steady_facts(&tensor).inspect(|facts| visit(&tensor, facts, (&source).into()));
            }
        }
    }
}

/// Set once a backward pass has started under a limit or a profile.
pub(super) static HAS_RUN_BACKWARD: AtomicBool = AtomicBool::new(false);

/// Whether there is an optimizer or has been a backward pass, and a module with parameters is in
/// training mode.
pub fn expects_backward(py: Python<'_>) -> bool {
    let all = |class| modules::instances(py, class);
    let is_training = |module: &Bound<'_, PyAny>| {
        let flag = instance_dict(module).and_then(|it| it.get_item("training").ok()?);
        flag.is_some_and(|it| it.extract().unwrap_or(false))
            && attribute_dict(module, "_parameters").is_some_and(|it| !it.is_empty())
    };
    let trains = HAS_RUN_BACKWARD.load(Relaxed) || !all(&host(py).optimizer).is_empty();
    trains && all(&host(py).module).iter().any(is_training)
}

/// `None` for what is no tensor, and while another thread may be replacing its storage.
pub fn steady_facts<'a>(object: &'a Bound<'_, PyAny>) -> Option<Facts<'a>> {
    host::native(object).filter(|_| !may_be_changing(object)).map(|it| it.facts())
}
