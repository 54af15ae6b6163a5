//! The lives of a ledger's large blocks, from which the package works out its advice.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_core::profile::{Life, Table, Traits};

use crate::arenas::Arena;
use crate::blocks::profiling;
use crate::host::{SourceFacts, Trace, callbacks};
use crate::profile::{self, Attribution, roles};

/// For each device: around its peak, or else up to its last refusal if that is wanted and known.
pub fn take(py: Python<'_>, arena: &Arena, wants_refusal: bool) -> Vec<Trace> {
    let Some(Attribution { ledger, .. }) = &arena.attribution else { return Vec::new() };
    let read = |table: &Table| match table.lives_at_refusal().filter(|_| wants_refusal) {
        Some(lives) => (lives, true),
        None => (table.lives_around_peak(), false),
    };
    let devices = arena.account().devices().into_iter();
    let tables: Vec<_> = devices.filter_map(|it| Some((it, ledger.read(it, read)?))).collect();
    let expects_backward = profile::expects_backward(py);
    let trace = |(device, (lives, ends_in_refusal)): (_, (Vec<Life>, bool))| {
        let (mut numbers, mut sources) = (FxHashMap::default(), Vec::new());
        let row = |Life { source, bytes, born, died, traits }: Life| {
            let number = *numbers.entry(source).or_insert_with_key(|source| {
                sources.push(SourceFacts::from(source));
                sources.len() - 1
            });
            (number, bytes, born, died, flags(traits))
        };
        let (lives, device) = (lives.into_iter().map(row).collect(), ToString::to_string(&device));
        Trace { device, sources, lives, ends_in_refusal, expects_backward }
    };
    tables.into_iter().map(trace).collect()
}

/// Has the package add its advice to the error of a large refusal that is leaving the arena.
#[cold]
pub fn advise(arena: &Arena, error: &Bound<'_, PyAny>) -> PyResult<()> {
    let py = error.py();
    let Some(Attribution { ledger, .. }) = &arena.attribution else { return Ok(()) };
    let is_worth_it = |device| ledger.read(device, Table::has_just_refused_much) == Some(true);
    if !arena.account().devices().into_iter().any(is_worth_it) {
        return Ok(());
    }
    // With only a limit, nothing has told the ledger what its blocks are for.
    let lacks_roles = !arena.options.has_profile();
    lacks_roles.then(|| roles::start(py, ledger));
    profiling::bring_up_to_date(py, arena);
    lacks_roles.then(|| roles::stop(py, ledger));
    callbacks(py).advise_on_refusal(py, error, take(py, arena, true))
}

/// In the order of `Life` in the package.
fn flags(traits: Traits) -> [bool; 7] {
    [
        traits.is_born_in_backward,
        traits.has_died_in_backward,
        traits.has_seen_backward,
        traits.is_for_backward,
        traits.is_loaded,
        traits.is_float32,
        traits.is_one_sample,
    ]
}
