//! Keeps the process's gauges up to date, and notices when it has outgrown its last report.

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::pyfunction;
use torcharena_core::budget::Device;
use torcharena_core::os::{gauges, process, resident};
use torcharena_core::thresholds::{GROWTH_STEP_BYTES, REPORTED_GROWTH_SHARE};
use torcharena_core::{pager, pool};

use crate::arenas::current;

/// What the pool held as the gauges were made. In a forked child, that is the parent's.
static INHERITED: AtomicUsize = AtomicUsize::new(0);
/// The highest sizes that have been reported: the resident one, and that of tensors on all devices.
static REPORTED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Returns the file of the gauges.
pub fn start(is_forked: bool) -> io::Result<File> {
    // Torch's destructors make much of its libraries resident, which must not come on top of what
    // the program has freed.
    extern "C" fn give_back() {
        pool::trim();
        refresh();
    }

    let file = gauges::show()?;
    (!is_forked).then(|| process::at_exit(give_back));
    INHERITED.store(if is_forked { tensor_bytes() } else { 0 }, Relaxed);
    REPORTED.iter().for_each(|size| size.store(0, Relaxed));
    let imports = if is_forked { 0 } else { plain_bytes().max(0) as usize };
    gauges::own().inspect(|gauges| gauges.imports.store(imports, Relaxed));
    Ok(file)
}

/// Resident bytes that are neither a file's, a tensor's nor an array's. Untouched tensors and
/// arrays can make it negative.
pub fn plain_bytes() -> isize {
    let arrays = gauges::own().map_or(0, |gauges| gauges.arrays.now());
    resident::anonymous().unwrap_or(0) as isize - (tensor_bytes() + arrays) as isize
}

/// Allocations raise the gauge of tensors at once. This also lowers it, and adds idle pages.
pub fn refresh() {
    let Some(gauges) = gauges::own() else { return };
    let anonymous = pager::anonymous_bytes();
    let tensors = pool::reserved_bytes() + anonymous;
    gauges.tensors.set(tensors.saturating_sub(INHERITED.load(Relaxed)));
    gauges.paged.store(pager::reserved_bytes().saturating_sub(anonymous), Relaxed);
}

/// Whether the process has outgrown its last report, once for each step of growth. It needs no GIL.
#[pyfunction]
pub fn has_grown() -> bool {
    let account = current::whole_program().map(|arena| arena.account());
    let peak_on = |device: Device| account.map_or(0, |it| it.peak_on(device));
    let tensors = account.iter().flat_map(|it| it.devices()).map(peak_on).sum();
    let sizes = [resident::total().unwrap_or(0), tensors];
    let is_over = |(size, reported): (&usize, &AtomicUsize)| {
        let reported = reported.load(Relaxed);
        *size > reported + reported / REPORTED_GROWTH_SHARE + GROWTH_STEP_BYTES
    };
    let has_grown = sizes.iter().zip(&REPORTED).any(is_over);
    if has_grown {
        sizes.iter().zip(&REPORTED).for_each(|(size, it)| _ = it.fetch_max(*size, Relaxed));
    }
    has_grown
}

fn tensor_bytes() -> usize {
    pool::reserved_bytes() + pager::anonymous_bytes()
}
