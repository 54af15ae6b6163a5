//! Measures what is alive as a block begins: training state, and the tensors that variables name.
//!
//! Finding every tensor would take a search of the whole heap for each pass.

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::budget::Device;
use torcharena_core::profile::{ModuleName, Role, Source, Sum};
use torcharena_torch::tensor::Facts;

use super::modules::Named;
use super::state::{self, is_parameter, steady_facts};
use crate::reach::variables;

pub(super) fn measure(py: Python<'_>, modules: &[Named<'_>]) -> Vec<(Device, Source, Sum)> {
    let (mut seen, mut rows) = (FxHashSet::default(), FxHashMap::<_, Sum>::default());
    let mut add = |facts: &Facts, role, module: Option<&ModuleName>| {
        let is_new = facts.storage_bytes > 0 && seen.insert(facts.storage);
        if let Some(device) = facts.device().filter(|_| is_new) {
            let source = Source { module: module.cloned(), role, ..Source::default() };
            *rows.entry((device, source)).or_default() += Sum::one(facts.storage_bytes);
        }
    };
    state::each(py, modules, &mut add);
    for variable in variables(py).unwrap_or_default() {
        let role = if is_parameter(&variable.object) { Role::Parameter } else { Role::Other };
        steady_facts(&variable.object).inspect(|facts| add(facts, role, None));
    }
    rows.into_iter().map(|((device, source), sum)| (device, source, sum)).collect()
}
