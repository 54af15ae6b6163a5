//! Keeps a first use from letting go of the GIL.
//!
//! PyO3 does so as it fills a lazy cell, for `intern!` too. If another thread forks just then, the
//! child waits for that cell for ever. `clippy.toml` keeps those cells out of our code.

use std::path::Path;

use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyMapping, PySequence};

/// As `pyo3::intern!`.
macro_rules! interned {
    ($py:expr, $text:expr) => {{
        use pyo3::types::PyString;
        static TEXT: std::sync::OnceLock<pyo3::Py<PyString>> = std::sync::OnceLock::new();
        TEXT.get_or_init(|| PyString::intern($py, $text).unbind()).bind($py)
    }};
}
pub(crate) use interned;

/// A structure that Python gets as a dictionary. PyO3's derive would use `intern!` for the keys.
macro_rules! dictionary {
    (
        $(#[$doc:meta])*
        pub struct $name:ident { $($(#[$field_doc:meta])* $vis:vis $field:ident: $kind:ty,)* }
    ) => {
        $(#[$doc])*
        pub struct $name { $($(#[$field_doc])* $vis $field: $kind,)* }

        impl<'py> IntoPyObject<'py> for $name {
            type Target = pyo3::types::PyDict;
            type Output = Bound<'py, Self::Target>;
            type Error = PyErr;

            fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
                let fields = Self::Target::new(py);
                $(fields.set_item(stringify!($field), self.$field)?;)*
                Ok(fields)
            }
        }
    };
}
pub(crate) use dictionary;

/// Fills, at import, the cells inside PyO3 that its conversions and their errors use.
pub fn fill_lazy_cells(py: Python<'_>) -> PyResult<()> {
    #[pyfunction]
    fn take_a_bool(_value: bool) {}

    for class in
        [py.get_type::<PyIterator>(), py.get_type::<PyMapping>(), py.get_type::<PySequence>()]
    {
        class.fully_qualified_name()?;
    }
    Path::new("").into_pyobject(py)?;
    drop(wrap_pyfunction!(take_a_bool, py)?.call1((py.None(),)));
    Ok(())
}
