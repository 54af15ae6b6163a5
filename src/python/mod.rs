//! The `torcharena._native` extension module.

mod arena;
mod births;
mod bystanders;
mod census;
mod classes;
mod cpython;
mod exit;
mod failures;
mod gil;
mod graphs;
mod handle;
mod held;
mod holders;
mod hooks;
mod host;
mod lanes;
mod refusal;
mod release;
mod saved;
mod search;
mod statement;
mod threads;
mod training;
mod watch;
