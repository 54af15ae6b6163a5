//! The Python exceptions that the extension raises.

pyo3::import_exception!(torcharena._errors, ArenaError);
pyo3::import_exception!(torcharena._errors, OwnershipError);
pyo3::import_exception!(torcharena._errors, WrongThreadError);
pyo3::import_exception!(torch, OutOfMemoryError);

pub(super) fn import_classes(py: pyo3::Python<'_>) {
    py.get_type::<ArenaError>();
    py.get_type::<OwnershipError>();
    py.get_type::<WrongThreadError>();
    py.get_type::<OutOfMemoryError>();
}

/// For a failure of libtorch or of the system, which says in its own words what went wrong.
pub fn arena_error(cause: impl ToString) -> pyo3::PyErr {
    ArenaError::new_err(cause.to_string())
}
