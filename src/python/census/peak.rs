//! A profile's figures, as the package takes them.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::budget::Device;
use crate::profile::{Place, Source, Sum, Table};
use crate::python::tracking::{Arena, profile_hooks};

/// File, line number and function.
type Born = Option<(String, u32, String)>;

/// Mirrors `_PeakRow` in `_native.pyi`, as the next two do their namesakes.
#[derive(IntoPyObject)]
struct PeakRow {
    device: String,
    bytes: usize,
    count: usize,
    born: Born,
    module: Option<String>,
    role: &'static str,
}

#[derive(IntoPyObject)]
struct Timeline {
    device: String,
    seconds: Vec<f64>,
    tracks: Vec<(Born, Vec<usize>)>,
}

#[derive(IntoPyObject, Default)]
pub(crate) struct Profile {
    peak: Vec<PeakRow>,
    before: Vec<PeakRow>,
    timelines: Vec<Timeline>,
    spilled: BTreeMap<String, usize>,
}

/// `None` for an arena that has no profile.
pub(crate) fn take(py: Python<'_>, arena: &Arena) -> Option<Profile> {
    let profile = arena.attribution.as_ref().filter(|_| arena.options.has_profile())?;
    if arena.is_open() {
        profile_hooks::bring_up_to_date(py, arena);
    }
    let (mut peak, mut timelines) = (Vec::new(), Vec::new());
    for device in arena.account().devices() {
        let read = |table: &Table| {
            peak.extend(table.at_peak().map(|(source, sum)| (device, source.clone(), sum)));
            timelines.extend(timeline(device, table));
            table.at_peak().map(|(_, sum)| sum.bytes).sum()
        };
        let explained = profile.ledger.read(device, read).unwrap_or(0);
        // The account hears of a block before the ledger does, and of its end after. With several
        // threads, its peak may include some that were on their way.
        let unexplained = arena.account().peak_on(device).saturating_sub(explained);
        if unexplained > 0 {
            peak.push((device, Source::default(), Sum { bytes: unexplained, count: 0 }));
        }
    }
    let (peak, before) = (rows(&peak), rows(&profile.before));
    Some(Profile { peak, before, timelines, spilled: spilled(arena) })
}

/// By the arena, and by those inside it that have ended.
fn spilled(arena: &Arena) -> BTreeMap<String, usize> {
    let mut moved = arena.recorder.as_ref().map(|it| it.spilled()).unwrap_or_default();
    let unrecorded = arena.spilling.iter().filter(|_| arena.is_open());
    for (device, bytes) in unrecorded.flat_map(|it| it.moved()) {
        *moved.entry(device).or_default() += bytes;
    }
    moved.into_iter().map(|(device, bytes)| (device.to_string(), bytes)).collect()
}

/// Sources that read the same are merged. Largest first.
fn rows(sources: &[(Device, Source, Sum)]) -> Vec<PeakRow> {
    let mut merged = FxHashMap::<_, Sum>::default();
    for (device, Source { place, module, role }, sum) in sources {
        let module = module.as_ref().and_then(|module| module.get());
        *merged.entry((*device, born(place), module, role.name())).or_default() += *sum;
    }
    let mut merged: Vec<_> = merged.into_iter().collect();
    merged.sort_unstable_by(|a, b| b.1.bytes.cmp(&a.1.bytes).then_with(|| a.0.cmp(&b.0)));
    let rows = merged.into_iter().map(|((device, born, module, role), sum)| PeakRow {
        device: device.to_string(),
        bytes: sum.bytes,
        count: sum.count,
        born,
        module: module.map(Into::into),
        role,
    });
    rows.collect()
}

fn timeline(device: Device, table: &Table) -> Option<Timeline> {
    let tracks = table.tracks()?;
    let mut lines: Vec<_> = tracks.lines().map(|(place, bytes)| (born(place), bytes)).collect();
    lines.sort_unstable();
    Some(Timeline { device: device.to_string(), seconds: tracks.seconds(), tracks: lines })
}

fn born(place: &Option<Place>) -> Born {
    place.as_ref().map(|it| (it.file.to_string(), it.number, it.function.to_string()))
}
