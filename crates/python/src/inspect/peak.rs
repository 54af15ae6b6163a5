//! A profile's figures, as the package takes them.

use std::collections::BTreeMap;
use std::ops::Range;

use pyo3::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::budget::{Cache, Device};
use torcharena_core::os::mappings;
use torcharena_core::profile::{Source, Sum, Table};
use torcharena_torch::{card, spill};

use crate::arenas::{Arena, BIRTHS, Purpose};
use crate::blocks::profiling;
use crate::cpython::{address, dictionary};
use crate::host::{SourceFacts, SourceLine};
use crate::profile::{self, Ledger};

/// Device, bytes, count, and where they came from.
pub type PeakRow = (String, usize, usize, SourceFacts);
/// A device, when each interval ended, and each line's bytes in those intervals.
type Timeline = (String, Vec<f64>, Vec<(Option<SourceLine>, Vec<usize>)>);
/// The peak, what was alive before the block, the timelines, the bytes spilled by device, and the GPUs.
pub type Profile = (Vec<PeakRow>, Vec<PeakRow>, Vec<Timeline>, BTreeMap<String, usize>, Vec<Gpu>);

dictionary! {
    /// What the process had on a GPU, when torch's cache there was at its largest.
    pub struct Gpu {
        device: String,
        tensors: usize,
        idle_cache: usize,
        fragmentation: usize,
        /// As it is now, since it only grows.
        context: usize,
        has_other_processes: bool,
    }
}

impl Gpu {
    fn of(device: Device, ledger: &Ledger) -> Option<Self> {
        let Cache { tensors, idle: idle_cache, fragmentation } = ledger.largest_cache(device)?;
        let (card, device) = (card::now(device)?, device.to_string());
        let (context, has_other_processes) = (card.context(), card.process.is_none());
        Some(Self { device, tensors, idle_cache, fragmentation, context, has_other_processes })
    }
}

/// `None` for an arena that has no profile.
pub fn take(py: Python<'_>, arena: &Arena) -> Option<Profile> {
    let profile = arena.attribution.as_ref().filter(|_| arena.options.has_profile())?;
    if arena.is_open() {
        profiling::bring_up_to_date(py, arena);
    }
    let (mut peak, mut series) = (Vec::new(), Vec::new());
    for device in arena.account().devices() {
        let read = |table: &Table| {
            peak.extend(table.at_peak().map(|(source, sum)| (device, source.into(), sum)));
            series.extend(timeline(device, table));
            table.at_peak().map(|(_, sum)| sum.bytes).sum()
        };
        let explained = profile.ledger.read(device, read).unwrap_or(0);
        // The account hears of a block before the ledger does, and of its end after. With several
        // threads, its peak may include some that were on their way.
        let bytes = arena.account().peak_on(device).saturating_sub(explained);
        if bytes > 0 {
            peak.push((device, (&Source::default()).into(), Sum { bytes, count: 0 }));
        }
    }
    let before = profile.before.iter().map(|(device, source, sum)| (*device, source.into(), *sum));
    let gpus = arena.account().devices().into_iter().filter_map(|it| Gpu::of(it, &profile.ledger));
    Some((rows(peak), rows(before), series, spilled(arena), gpus.collect()))
}

/// The resident part of the weights that are in mapped files, which no allocator hears of, and the
/// paths of those files.
pub fn mapped_weights(py: Python<'_>) -> (Vec<PeakRow>, Vec<String>) {
    let (mut seen, mut weights) = (FxHashSet::default(), Vec::<(Range<usize>, _)>::new());
    profile::each_weight(py, |tensor, facts, source| {
        if facts.is_on_cpu && facts.with_charge(|_| ()).is_none() && seen.insert(facts.data) {
            let births = BIRTHS.read(py);
            let birth = births.get(address(tensor)).and_then(|record| record.birth.as_ref());
            let source = SourceFacts(birth.map(|it| (&it.line).into()), None, source.2, source.3);
            weights.push((facts.data..facts.data + facts.storage_bytes, source));
        }
    });
    let found = mappings::resident_in_files(weights.iter().map(|it| it.0.clone()));
    let (mut sources, mut files) = (Vec::new(), FxHashSet::default());
    for ((_, source), found) in weights.into_iter().zip(found) {
        let Some((file, bytes)) = found else { continue };
        files.insert(file);
        sources.extend((bytes > 0).then(|| (Device::CPU, source, Sum::one(bytes))));
    }
    (rows(sources), files.into_iter().collect())
}

/// By the arena, and by those inside it that have ended.
fn spilled(arena: &Arena) -> BTreeMap<String, usize> {
    let mut moved = arena.recorder.as_ref().map(|it| it.spilled()).unwrap_or_default();
    let unrecorded = arena.spilling.iter().filter(|_| arena.is_open());
    let of_process = spill::of_process().filter(|_| arena.options.purpose == Purpose::WholeProgram);
    let of_process = of_process.into_iter().flat_map(|it| it.moved());
    for (device, bytes) in unrecorded.flat_map(|it| it.moved()).chain(of_process) {
        *moved.entry(device).or_default() += bytes;
    }
    moved.into_iter().map(|(device, bytes)| (device.to_string(), bytes)).collect()
}

/// Sources that read the same are merged. Largest first.
pub fn rows(sources: impl IntoIterator<Item = (Device, SourceFacts, Sum)>) -> Vec<PeakRow> {
    let mut merged = FxHashMap::<_, Sum>::default();
    for (device, source, sum) in sources {
        *merged.entry((device, source)).or_default() += sum;
    }
    let mut merged: Vec<_> = merged.into_iter().collect();
    merged.sort_unstable_by(|a, b| b.1.bytes.cmp(&a.1.bytes).then_with(|| a.0.cmp(&b.0)));
    let row = |((device, source), sum): ((Device, _), Sum)| {
        (device.to_string(), sum.bytes, sum.count, source)
    };
    merged.into_iter().map(row).collect()
}

fn timeline(device: Device, table: &Table) -> Option<Timeline> {
    let tracks = table.tracks()?;
    let mut lines: Vec<_> =
        tracks.lines().map(|(place, bytes)| (place.as_ref().map(Into::into), bytes)).collect();
    lines.sort_unstable();
    Some((device.to_string(), tracks.seconds(), lines))
}
