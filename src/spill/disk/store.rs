//! One unlinked file, the space in it, and whether the page cache has kept it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::extents::Extents;
use crate::os::file;
use crate::os::memory::PAGE;
use crate::spill::fork::{self, lock};

pub(super) struct Store {
    file: File,
    folder: PathBuf,
    forks: usize,
    /// Whether it was meant to bypass the page cache, and whether it does. Some file systems cannot.
    wants_direct: bool,
    is_direct: bool,
    /// The bytes that this pass has read back, and those that the device had to supply.
    read: AtomicUsize,
    missed: AtomicUsize,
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
    pub(super) fn create(folder: PathBuf, wants_direct: bool) -> Result<Self, String> {
        let file = tempfile::tempfile_in(&folder).map_err(|error| {
            format!("making a file in {} failed: {error}. {REMEDY}", folder.display())
        })?;
        let is_direct = wants_direct && file::bypass_cache(&file).is_ok();
        let (forks, (read, missed, extents, damage)) = (fork::count(), Default::default());
        Ok(Self { file, folder, forks, wants_direct, is_direct, read, missed, extents, damage })
    }

    pub(super) fn can_serve(&self, folder: &Path, wants_direct: bool) -> bool {
        let is_sound = !self.is_shared() && self.damage.get().is_none();
        is_sound && self.folder == folder && self.wants_direct == wants_direct
    }

    pub(super) fn length(&self) -> u64 {
        self.file.metadata().map_or(0, |it| it.len())
    }

    pub(super) fn missed_the_cache(&self) -> bool {
        self.missed.load(Relaxed) > self.read.load(Relaxed) / 2
    }

    pub(super) fn forget_reads(&self) {
        self.read.store(0, Relaxed);
        self.missed.store(0, Relaxed);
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
        bytes.next_multiple_of(if self.is_direct { PAGE } else { 1 }) as u64
    }
}

const REMEDY: &str = "Make room there, or name another folder with spill=folder.";

impl Extent {
    /// # Safety
    /// The memory must be valid for the extent's bytes.
    pub(super) unsafe fn write(&self, address: usize) -> Result<(), String> {
        let Store { file, folder, is_direct, .. } = &*self.store;
        // SAFETY: promised by the caller.
        let outcome = unsafe { file::write(file, self.offset, address, self.bytes, *is_direct) };
        let folder = folder.display();
        outcome.map_err(|error| format!("writing to a file in {folder} failed: {error}. {REMEDY}"))
    }

    /// # Safety
    /// The memory must be valid for the extent's bytes, and nothing else may use it.
    pub(super) unsafe fn read(&self, address: usize) -> Result<(), String> {
        let store = &self.store;
        let describe = |error: io::Error| {
            format!("reading from a file in {} failed: {error}.", store.folder.display())
        };
        let (is_direct, before) = (store.is_direct, file::bytes_from_devices());
        // SAFETY: promised by the caller.
        unsafe { file::read(&store.file, self.offset, address, self.bytes, is_direct) }
            .map_err(describe)?;
        if is_direct {
            return Ok(());
        }
        store.read.fetch_add(self.bytes, Relaxed);
        store.missed.fetch_add(file::bytes_from_devices() - before, Relaxed);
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
