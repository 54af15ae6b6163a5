//! Gives the data of NumPy's arrays its lines, now and at its peak.

use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_core::os::gauges;
use torcharena_core::os::generation::Generation;
use torcharena_core::profile::{BlockId, Place, Source, Sum, Table};
use torcharena_core::thresholds::{GROWTH_STEP_BYTES, SMALLEST_NOTED_ARRAY};

use crate::arenas::recorder;
use crate::cpython::{self, ArrayHook, ThisThread};

#[derive(Default)]
struct Arrays {
    trusted_file: Box<str>,
    table: Table,
    by_address: FxHashMap<usize, BlockId>,
    /// The live bytes at which the next census is due.
    next_census: usize,
}

/// Behind a pointer, so that a forked child can leave behind a lock that was taken.
static ARRAYS: AtomicPtr<(Generation, Mutex<Arrays>)> = AtomicPtr::new(ptr::null_mut());

/// Starts with no arrays. `api` is NumPy's `_ARRAY_API`.
#[pyfunction]
pub fn follow_arrays(api: &Bound<'_, PyAny>, trusted_file: &str) -> PyResult<()> {
    let (trusted_file, next_census) = (trusted_file.into(), GROWTH_STEP_BYTES);
    let arrays = Mutex::new(Arrays { trusted_file, next_census, ..Arrays::default() });
    ARRAYS.store(Box::into_raw(Box::new((Generation::current(), arrays))), Release);
    cpython::hook_arrays::<Arrays>(api)
}

pub fn at_peak() -> Vec<(Source, Sum)> {
    let copy = |it: &Arrays| it.table.at_peak().map(|row| (row.0.clone(), row.1)).collect();
    lock().as_deref().map(copy).unwrap_or_default()
}

/// The line that made the data at this address.
pub fn place_of(address: usize) -> Option<Place> {
    let arrays = lock()?;
    arrays.table.source_of(*arrays.by_address.get(&address)?)?.place.clone()
}

fn lock() -> Option<MutexGuard<'static, Arrays>> {
    // SAFETY: it is never freed.
    let (generation, arrays) = unsafe { ARRAYS.load(Acquire).as_ref() }?;
    (!generation.is_inherited()).then(|| arrays.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Arrays {
    fn show(&self) -> usize {
        let live = self.table.live_bytes();
        gauges::own().inspect(|gauges| gauges.arrays.set(live));
        live
    }
}

impl ArrayHook for Arrays {
    fn allocated(address: usize, bytes: usize) {
        let Some(mut arrays) = (bytes >= SMALLEST_NOTED_ARRAY).then(lock).flatten() else { return };
        let locate = |thread: ThisThread| cpython::locate(thread, &arrays.trusted_file);
        let source = ThisThread::with(locate).flatten().map(|it| it.source()).unwrap_or_default();
        let id = arrays.table.add(source, bytes);
        // A handler of the program's own may have freed the last block at this address.
        if let Some(stale) = arrays.by_address.insert(address, id) {
            arrays.table.remove(stale);
        }
        let live = arrays.show();
        if live >= arrays.next_census {
            arrays.next_census = live + live / 4 + GROWTH_STEP_BYTES;
            drop(arrays);
            recorder::request_census();
        }
    }

    fn freeing(address: usize) {
        let Some(mut arrays) = lock() else { return };
        if let Some(id) = arrays.by_address.remove(&address) {
            arrays.table.remove(id);
            arrays.show();
        }
    }
}
