//! The `torcharena._native` extension module.
//!
//! Each folder uses only those after it in this list, and the crate's other top-level folders:
//! `bindings`, `census`, `block`, `owned`, `release`, `tracking`, `reach`, `host`, `cpython`.

mod bindings;
mod block;
mod census;
mod cpython;
mod host;
mod owned;
mod reach;
mod release;
mod tracking;

#[cfg(misuse)]
#[path = "../../tests/compile_fail/private/programs.rs"]
mod misuse;
