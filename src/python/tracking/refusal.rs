//! The message for an allocation that a limit refuses.

use std::cmp::Reverse;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::budget::Bytes;
use crate::budget::Refusal;
use crate::python::host;
use crate::python::tracking::births::BIRTHS;
use crate::python::tracking::current;

/// Adds the lines whose tensors take the most of the exhausted budget.
pub(crate) fn explain(py: Python<'_>, refusal: Refusal) -> Option<String> {
    const LINES_SHOWN: usize = 5;
    let Refusal::OverLimit(over) = refusal else { return None };
    let payer = current::with_current(|arena| arena?.lineage().nth(over.depth).cloned())?;
    let account = &**payer.ledger.budget.account();
    let (mut seen, mut by_line) = (FxHashSet::default(), FxHashMap::default());
    let births = BIRTHS.read(py);
    let mut records: Vec<_> = births.iter().collect();
    // Oldest first, so that a storage is put down to its base and not to a view.
    records.sort_unstable_by_key(|(_, record)| record.serial);
    for (address, record) in records {
        let (Some(birth), Some(object)) = (record.birth, births.object(py, address)) else {
            continue;
        };
        let Some(facts) = host::native(&object).map(|tensor| tensor.facts()) else { continue };
        let is_charged = facts.with_charge(|charge| {
            charge.account().is_some_and(|it| it.lineage().any(|it| std::ptr::eq(it, account)))
        });
        if is_charged == Some(true) && seen.insert(facts.storage) {
            let (bytes, count) = by_line.entry(birth.line).or_insert((0, 0));
            (*bytes, *count) = (*bytes + facts.storage_bytes, *count + 1);
        }
    }
    let mut largest: Vec<_> = by_line.into_iter().collect();
    largest.sort_unstable_by_key(|&(line, (bytes, _))| (Reverse(bytes), line.id));
    let mut message = refusal.describe(&payer.describe());
    if !largest.is_empty() {
        message += " The largest live lines:";
    }
    for (line, (bytes, count)) in largest.into_iter().take(LINES_SHOWN) {
        let plural = if count == 1 { "" } else { "s" };
        message += &format!("\n  {} in {count} tensor{plural} from {line}", Bytes(bytes));
    }
    Some(message)
}
