//! The arithmetic of leak reports: when growth is suspicious, and how live tensors form groups.
//!
//! It uses no other folder, and knows neither libtorch nor Python.

mod climb;
mod groups;
mod growth;
mod line;
mod timeline;

pub(crate) use {
    climb::{Climb, Look},
    groups::{Group, Sighting, Storage, Via, group},
    growth::{Growth, LEAK_PASSES, Level},
    line::{Line, Lines},
    timeline::Timeline,
};
