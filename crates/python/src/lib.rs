//! The `torcharena._native` extension module. It links no libtorch: it loads an adapter at import.
//!
//! Each folder uses only those after it in this list: `api`, `hooks`, `inspect`, `job`,
//! `blocks`, `owners`, `release`, `limits`, `arenas`, `profile`, `reach`, `host`, `cpython`.

mod api;
mod arenas;
mod blocks;
mod cpython;
mod hooks;
mod host;
mod inspect;
mod job;
mod limits;
mod owners;
mod profile;
mod reach;
mod release;

#[cfg(misuse)]
#[path = "../../../tests/compile_fail/private/programs.rs"]
mod misuse;
