//! The variables from which live objects can be reached.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use rustc_hash::FxHashSet;

use crate::cpython::{self, Origin, address};

pub struct Variable<'py> {
    pub object: Bound<'py, PyAny>,
    pub name: String,
    /// It is in the user's own code, and not in a library's.
    pub is_users: bool,
    /// The address of the running function's code, if it is a local.
    pub code: Option<usize>,
    /// The address of the namespace or the cell that it is in.
    pub home: Option<usize>,
}

/// The variables of every running function, and the globals of the user's.
pub fn variables(py: Python<'_>) -> PyResult<Vec<Variable<'_>>> {
    let (mut found, mut namespaces) = (Vec::new(), Vec::new());
    for frame in cpython::running_frames(py)? {
        let is_users = frame.origin == Origin::User;
        let variables = frame.variables.into_iter();
        found.extend(variables.map(|local| Variable {
            object: local.object,
            name: local.name.to_string(),
            is_users,
            code: Some(frame.code),
            home: local.cell,
        }));
        namespaces.extend(frame.namespaces.into_iter().filter(|_| is_users));
    }
    let mut seen = FxHashSet::default();
    for namespace in namespaces.iter().filter(|namespace| seen.insert(address(namespace))) {
        found.extend(named(namespace, true));
    }
    Ok(found)
}

pub fn named<'py>(namespace: &Bound<'py, PyDict>, is_users: bool) -> Vec<Variable<'py>> {
    // IPython has several names for each result. `Out[3]` is the one that tells of the cell.
    let is_notebook = ["Out", "_oh"].iter().all(|it| namespace.contains(it).unwrap_or(false));
    let is_alias = |name: &str| {
        let rest = name.strip_prefix('_').filter(|_| is_notebook);
        rest.is_some_and(|it| it == "oh" || it.chars().all(|c| c == '_' || c.is_ascii_digit()))
    };
    let variable = |(name, object): (Bound<'py, PyAny>, _)| {
        let name = name.cast_exact::<PyString>().ok()?.to_string_lossy().into_owned();
        let (is_users, home) = (is_users && !is_alias(&name), Some(address(namespace)));
        Some(Variable { object, name, is_users, code: None, home })
    };
    namespace.iter().filter_map(variable).collect()
}

pub fn globals_of_users_modules<'py>(modules: &Bound<'py, PyDict>) -> Vec<Variable<'py>> {
    let globals = |module: Variable<'py>| {
        let names = module.object.cast::<PyModule>().ok()?.dict();
        let file = names.get_item("__file__").ok()??.cast_into_exact::<PyString>().ok()?;
        let is_users = Origin::of(&file.to_string_lossy()) == Origin::User;
        let globals = is_users.then(|| named(&names, true))?.into_iter();
        let prefix = if module.name == "__main__" { String::new() } else { module.name + "." };
        let qualified = move |it: Variable<'py>| Variable { name: prefix.clone() + &it.name, ..it };
        Some(globals.filter(|it| !it.object.is_instance_of::<PyModule>()).map(qualified))
    };
    named(modules, false).into_iter().filter_map(globals).flatten().collect()
}
