//! The variables from which live objects can be reached.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use rustc_hash::FxHashSet;

use crate::python::cpython::{self, Origin, address};

pub(crate) struct Variable<'py> {
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) name: String,
    /// It is in the user's own code, and not in a library's.
    pub(crate) is_users: bool,
}

/// The variables of every running function, and the globals of the user's.
pub(crate) fn variables(py: Python<'_>) -> PyResult<Vec<Variable<'_>>> {
    let (mut found, mut namespaces) = (Vec::new(), Vec::new());
    for frame in cpython::running_frames(py)? {
        let is_users = frame.origin == Origin::User;
        let variables = frame.variables.into_iter();
        found.extend(variables.map(|(name, object)| Variable {
            object,
            name: name.to_string(),
            is_users,
        }));
        namespaces.extend(frame.namespaces.into_iter().filter(|_| is_users));
    }
    let mut seen = FxHashSet::default();
    for namespace in namespaces.iter().filter(|namespace| seen.insert(address(namespace))) {
        found.extend(named(namespace, true));
    }
    Ok(found)
}

pub(crate) fn named<'py>(namespace: &Bound<'py, PyDict>, is_users: bool) -> Vec<Variable<'py>> {
    let variable = |(name, object): (Bound<'py, PyAny>, _)| {
        let name = name.cast_exact::<PyString>().ok()?.to_string_lossy().into_owned();
        Some(Variable { object, name, is_users })
    };
    namespace.iter().filter_map(variable).collect()
}

pub(crate) fn globals_of_users_modules<'py>(modules: &Bound<'py, PyDict>) -> Vec<Variable<'py>> {
    let globals = |module: Variable<'py>| {
        let names = module.object.cast::<PyModule>().ok()?.dict();
        let file = names.get_item("__file__").ok()??.cast_into_exact::<PyString>().ok()?;
        let is_users = Origin::of(&file.to_string_lossy()) == Origin::User;
        let globals = is_users.then(|| named(&names, true))?.into_iter();
        let qualified = move |it: Variable<'py>| Variable {
            name: format!("{}.{}", module.name, it.name),
            ..it
        };
        Some(globals.filter(|it| !it.object.is_instance_of::<PyModule>()).map(qualified))
    };
    named(modules, false).into_iter().filter_map(globals).flatten().collect()
}

/// The addresses of the objects that other threads have passed to the native calls they are in.
pub(crate) fn operands_of_other_threads(py: Python<'_>) -> PyResult<FxHashSet<usize>> {
    let innermost = cpython::running_calls(py)?.into_iter().filter(|call| call.is_innermost);
    Ok(innermost.flat_map(|call| call.operands).collect())
}
