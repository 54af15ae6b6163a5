//! One unlinked file, the space in it, and how fast its disk has been.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::extents::Extents;
use crate::os::file;
use crate::os::memory::PAGE;
use crate::spill::fork::{self, lock};

pub(super) struct Store {
    file: File,
    folder: PathBuf,
    forks: usize,
    /// Present if it bypasses the page cache.
    speed: Option<Arc<Speed>>,
    extents: Mutex<Extents>,
    /// The kernel reports a failure to write its cache back only once, and not which bytes it lost.
    damage: OnceLock<String>,
}

/// A part of a store, which is given back when this is dropped.
pub(super) struct Extent {
    store: Arc<Store>,
    offset: u64,
    pub(super) bytes: usize,
}

impl Store {
    pub(super) fn create(folder: PathBuf, speed: Option<Arc<Speed>>) -> Result<Self, String> {
        let file = tempfile::tempfile_in(&folder).map_err(|error| {
            format!("making a file in {} failed: {error}. {REMEDY}", folder.display())
        })?;
        // Some file systems cannot.
        let speed = speed.filter(|_| file::bypass_cache(&file).is_ok());
        let (extents, damage) = Default::default();
        Ok(Self { file, folder, forks: fork::count(), speed, extents, damage })
    }

    /// Whether another process may be reading any part of it, so that none can be used again.
    pub(super) fn is_shared(&self) -> bool {
        self.forks != fork::count()
    }

    pub(super) fn take(self: Arc<Self>, bytes: usize) -> Extent {
        let offset = lock(&self.extents).take(self.space_for(bytes));
        Extent { store: self, offset, bytes }
    }

    fn space_for(&self, bytes: usize) -> u64 {
        bytes.next_multiple_of(if self.speed.is_some() { PAGE } else { 1 }) as u64
    }
}

const REMEDY: &str = "Make room there, or name another folder with spill=folder.";

impl Extent {
    /// # Safety
    /// The memory must be valid for the extent's bytes.
    pub(super) unsafe fn write(&self, address: usize) -> Result<(), String> {
        let (store, start) = (&self.store, Instant::now());
        let is_direct = store.speed.is_some();
        // SAFETY: promised by the caller.
        unsafe { file::write(&store.file, self.offset, address, self.bytes, is_direct) }.map_err(
            |error| {
                format!("writing to a file in {} failed: {error}. {REMEDY}", store.folder.display())
            },
        )?;
        store.speed.as_ref().inspect(|speed| speed.note(self.bytes, start.elapsed()));
        Ok(())
    }

    /// # Safety
    /// The memory must be valid for the extent's bytes, and nothing else may use it.
    pub(super) unsafe fn read(&self, address: usize) -> Result<(), String> {
        let store = &self.store;
        let describe = |error: io::Error| {
            format!("reading from a file in {} failed: {error}.", store.folder.display())
        };
        let is_direct = store.speed.is_some();
        // SAFETY: promised by the caller.
        unsafe { file::read(&store.file, self.offset, address, self.bytes, is_direct) }
            .map_err(describe)?;
        if is_direct {
            return Ok(());
        }
        if let Err(error) = file::check_write_back(&store.file) {
            store.damage.get_or_init(|| describe(error));
        }
        store.damage.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        lock(&self.store.extents).give(self.offset, self.store.space_for(self.bytes));
    }
}

/// A disk is slow if none of its first large writes was fast. A busy machine delays some, not all.
pub(super) struct Speed {
    slow_writes: AtomicU32,
    has_been_fast: AtomicBool,
}

impl Speed {
    const SAMPLES: u32 = 8;
    const SMALLEST_SAMPLE: usize = 2 << 20;
    const BYTES_PER_SECOND: f64 = 1e9;

    pub(super) fn new(is_slow: bool) -> Self {
        let slow_writes = AtomicU32::new(if is_slow { Self::SAMPLES } else { 0 });
        Self { slow_writes, has_been_fast: AtomicBool::new(false) }
    }

    pub(super) fn is_slow(&self) -> bool {
        !self.has_been_fast.load(Relaxed) && self.slow_writes.load(Relaxed) >= Self::SAMPLES
    }

    fn note(&self, bytes: usize, time: Duration) {
        if bytes as f64 >= Self::BYTES_PER_SECOND * time.as_secs_f64() {
            self.has_been_fast.store(true, Relaxed);
        } else if bytes >= Self::SMALLEST_SAMPLE {
            self.slow_writes.fetch_add(1, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_fast_write_outweighs_slow_ones() {
        let speed = Speed::new(false);
        let write = |bytes, milliseconds| speed.note(bytes, Duration::from_millis(milliseconds));
        (0..100).for_each(|_| write(300_000, 1));
        assert!(!speed.is_slow());
        (0..8).for_each(|_| write(4_000_000, 40));
        assert!(speed.is_slow());
        write(4_000_000, 1);
        assert!(!speed.is_slow());
    }
}
