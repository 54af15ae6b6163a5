//! What the Python package lends the extension: classes to recognise, and functions to call back.
//!
//! It may use `cpython`. Every call into the package goes through [`Callbacks`].

mod callbacks;
mod errors;
mod findings;
mod lent;
mod tensors;
mod values;

pub(crate) use errors::{ArenaError, OutOfMemoryError, OwnershipError, WrongThreadError};
pub(crate) use findings::{Alarm, Finding, Next, RootVariable, Sign};
pub(crate) use lent::{Host, callbacks, connect, host, is_container};
pub(crate) use tensors::{existing_object, facts, native};
pub(crate) use values::{Cause, Fate, HandleEnd, ReleaseRecord, SourceLine};

pub(crate) fn add_classes(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
    findings::add_classes(module)?;
    values::add_classes(module)
}
