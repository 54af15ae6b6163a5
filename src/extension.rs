//! The root of `torcharena._native`. It links no libtorch: `sys` loads an adapter at import.
//!
//! Its unit tests are those of the core, which needs neither libtorch nor Python.
#![cfg_attr(test, allow(dead_code, unused_imports))]

mod budget;
mod leaks;
mod os;
mod pool;
mod profile;
#[cfg(not(test))]
mod python;
mod scope;
mod spill;
#[cfg(not(test))]
mod sys;

#[cfg(test)]
#[path = "../tests/compile_fail/private/check.rs"]
mod compile_fail;
