//! What the Python package lends the extension: classes to recognise, and functions to call back.
//!
//! It may use `cpython`. Every call into the package goes through [`Callbacks`].

mod callbacks;
mod errors;
mod lent;
mod tensors;
mod values;

pub(crate) use errors::{ArenaError, OutOfMemoryError, OwnershipError, WrongThreadError};
pub(crate) use lent::{Host, callbacks, connect, host, is_container};
pub(crate) use tensors::{existing_object, facts, native};
pub(crate) use values::{Cause, Fate, Finding, HandleEnd, ReleaseRecord, SourceLine, add_classes};
