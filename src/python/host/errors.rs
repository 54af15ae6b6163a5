//! The Python exceptions that the extension raises.

pyo3::import_exception!(torcharena._errors, ArenaError);
pyo3::import_exception!(torcharena._errors, OwnershipError);
pyo3::import_exception!(torcharena._errors, WrongThreadError);
pyo3::import_exception!(torch, OutOfMemoryError);
