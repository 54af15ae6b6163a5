//! One unlinked file, the space in it, and whether the page cache has kept it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::extents::Extents;
use crate::os::memory::PAGE;
use crate::os::{file, openmp};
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

const PIECE: usize = 512 << 10;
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

    pub(super) fn is_direct(&self) -> bool {
        self.store.is_direct
    }

    /// With `uses_team`, the caller's OpenMP threads share a large copy from the page cache.
    ///
    /// # Safety
    /// The memory must be valid for the extent's bytes, and nothing else may use it.
    pub(super) unsafe fn read(&self, address: usize, uses_team: bool) -> Result<(), String> {
        let (store, next, failure) = (&*self.store, AtomicUsize::new(0), OnceLock::new());
        let is_shared = uses_team && !store.is_direct && self.bytes > PIECE;
        let piece = if is_shared { PIECE } else { self.bytes };
        let read_pieces = || {
            let before = file::bytes_from_devices();
            while let start = next.fetch_add(piece, Relaxed)
                && start < self.bytes
            {
                let (offset, bytes) = (self.offset + start as u64, piece.min(self.bytes - start));
                // SAFETY: promised by the caller, and each piece goes to one thread.
                let outcome = unsafe {
                    file::read(&store.file, offset, address + start, bytes, store.is_direct)
                };
                _ = outcome.map_err(|error| failure.set(error));
            }
            store.missed.fetch_add(file::bytes_from_devices() - before, Relaxed);
        };
        match is_shared && fork::ancestors() == 0 {
            true => openmp::on_each_thread(read_pieces),
            false => read_pieces(),
        }
        store.read.fetch_add(self.bytes, Relaxed);

        let describe = |error: io::Error| {
            format!("reading from a file in {} failed: {error}.", store.folder.display())
        };
        if let (false, Err(error)) = (store.is_direct, file::check_write_back(&store.file)) {
            store.damage.get_or_init(|| describe(error));
        }
        let damage = || store.damage.get().cloned();
        failure.into_inner().map(describe).or_else(damage).map_or(Ok(()), Err)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        lock(&self.store.extents).give(self.offset, self.store.space_for(self.bytes));
    }
}
