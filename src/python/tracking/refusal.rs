//! The message for an allocation that a limit refuses.

use std::cmp::Reverse;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::births::BIRTHS;
use super::current;
use crate::budget::{AccountId, Bytes, Device, Refusal};
use crate::python::host;

/// The first line of the message. It needs no GIL.
pub(crate) fn heading(refusal: Refusal) -> String {
    let payer = refusal.account().and_then(current::describe);
    refusal.describe(payer.as_deref().unwrap_or("The arena"))
}

/// The rest of it: the lines whose tensors take the most of the exhausted account.
pub(crate) fn largest_lines(py: Python<'_>, account: AccountId, device: Device) -> String {
    const LINES_SHOWN: usize = 5;
    let (mut seen, mut by_line) = (FxHashSet::default(), FxHashMap::default());
    let births = BIRTHS.read(py);
    let mut records: Vec<_> = births.iter().collect();
    // Oldest first, so that a storage is put down to its base and not to a view.
    records.sort_unstable_by_key(|(_, record)| record.serial);
    for (address, record) in records {
        let (Some(birth), Some(object)) = (&record.birth, births.object(py, address)) else {
            continue;
        };
        let Some(facts) = host::facts(&object).filter(|it| it.device() == Some(device)) else {
            continue;
        };
        let is_charged = facts.with_charge(|charge| charge.is_within(account));
        if is_charged == Some(true) && seen.insert(facts.storage) {
            let (bytes, count) = by_line.entry(&birth.line).or_insert((0, 0));
            (*bytes, *count) = (*bytes + facts.storage_bytes, *count + 1);
        }
    }
    let mut largest: Vec<_> = by_line.into_iter().collect();
    largest.sort_unstable_by_key(|&(line, (bytes, _))| (Reverse(bytes), line.id));
    let mut message = String::new();
    if !largest.is_empty() {
        message += " The largest live lines:";
    }
    for (line, (bytes, count)) in largest.into_iter().take(LINES_SHOWN) {
        let plural = if count == 1 { "" } else { "s" };
        message += &format!("\n  {} in {count} tensor{plural} from {line}", Bytes(bytes));
    }
    message
}
