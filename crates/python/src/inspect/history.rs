//! The parts of a report that were gathered as the block ran.

use pyo3::prelude::*;

use crate::arenas::Arena;
use crate::host::SourceLine;

/// The totals of all passes at one line.
#[pyclass(frozen, get_all, module = "torcharena._native")]
#[derive(Clone)]
pub struct ArenaTotals {
    line: SourceLine,
    parent: Option<SourceLine>,
    name: Option<String>,
    passes: u64,
    born: u64,
    released: u64,
    kept: u64,
    escaped: u64,
    peak_bytes: usize,
}

#[pyclass(frozen, get_all, module = "torcharena._native")]
#[derive(Default)]
pub struct History {
    /// Seconds and bytes.
    timeline: Vec<(f64, usize)>,
    /// The reporting arena comes first.
    arenas: Vec<ArenaTotals>,
}

pub fn take(arena: &Arena) -> Option<History> {
    let recorder = arena.recorder.as_ref()?;
    let mut rows = recorder.rows();
    // An arena adds its own row only as it finishes.
    if !rows.iter().any(|row| row.line == arena.site.line) {
        rows.push(arena.this_pass());
    }
    rows.sort_by_key(|row| (row.line != arena.site.line, row.line.id));
    let totals = rows.iter().map(|row| ArenaTotals {
        line: (&row.line).into(),
        parent: row.parent.as_ref().map(Into::into),
        name: row.name.as_deref().map(Into::into),
        passes: row.passes,
        born: row.totals.born,
        released: row.totals.released,
        kept: row.totals.kept,
        escaped: row.totals.escaped,
        peak_bytes: row.totals.peak_bytes,
    });
    Some(History { timeline: recorder.timeline(), arenas: totals.collect() })
}
