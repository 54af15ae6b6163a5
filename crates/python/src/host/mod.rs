//! What the Python package lends the extension: classes to recognise, and functions to call back.
//!
//! It may use `cpython`. Every call into the package goes through [`Callbacks`].

mod callbacks;
mod errors;
mod findings;
mod lent;
mod tensors;
mod values;

pub use callbacks::built_error;
pub use errors::{ArenaError, OutOfMemoryError, OwnershipError, WrongThreadError, arena_error};
pub use findings::{
    Access, Alarm, Finding, Holder, Members, Next, PinnedBy, Root, RootVariable, Sign, Step,
};
pub use lent::{Host, callbacks, connect, host, is_container};
pub use tensors::{existing_object, existing_storage, facts, native, storage_facts};
pub use values::{Cause, Fate, HandleEnd, ReleaseRecord, SourceFacts, SourceLine, Trace};
