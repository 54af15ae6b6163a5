//! Unlinked files that serve as one, the space in them, and whether the page cache has kept them.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use super::extents::Extents;
use super::stripes::{self, Piece};
use crate::os::memory::PAGE;
use crate::os::{file, huge_pages, openmp};
use crate::spill::fork::{self, lock};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    /// Through the page cache, in so many files.
    Cached(usize),
    Direct,
}

pub(super) struct Store {
    files: Vec<File>,
    folder: PathBuf,
    forks: usize,
    mode: Mode,
    /// Whether it does bypass the page cache. Some file systems cannot.
    is_direct: bool,
    /// The kernel may search long before it refuses, so it is not asked again in the same pass.
    asks_for_huge_pages: AtomicBool,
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

const REMEDY: &str = "Make room there, or name another folder with spill=folder.";

impl Store {
    pub(super) fn create(folder: PathBuf, mode: Mode) -> Result<Self, String> {
        let count = if let Mode::Cached(files) = mode { files } else { 1 };
        let files: io::Result<Vec<_>> =
            (0..count).map(|_| tempfile::tempfile_in(&folder)).collect();
        let files = files.map_err(|error| {
            format!("making a file in {} failed: {error}. {REMEDY}", folder.display())
        })?;
        let is_direct = mode == Mode::Direct && file::bypass_cache(&files[0]).is_ok();
        let (forks, (asks_for_huge_pages, read, missed, extents, damage)) =
            (fork::count(), Default::default());
        Ok(Self {
            files,
            folder,
            forks,
            mode,
            is_direct,
            asks_for_huge_pages,
            read,
            missed,
            extents,
            damage,
        })
    }

    pub(super) fn can_serve(&self, folder: &Path, mode: Mode) -> bool {
        let is_sound = !self.is_shared() && self.damage.get().is_none();
        is_sound && self.folder == folder && self.mode == mode
    }

    /// Whether it is worth keeping for the next pass, and writing on several threads.
    pub(super) fn is_large(&self) -> bool {
        self.files.iter().flat_map(File::metadata).map(|it| it.len()).sum::<u64>() >= 64 << 20
    }

    pub(super) fn missed_the_cache(&self) -> bool {
        self.missed.load(Relaxed) > self.read.load(Relaxed) / 2
    }

    pub(super) fn begin_pass(&self) {
        self.read.store(0, Relaxed);
        self.missed.store(0, Relaxed);
        self.asks_for_huge_pages.store(self.is_direct && huge_pages::are_allowed(), Relaxed);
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

/// With `uses_team`, the caller's OpenMP threads share a large copy to or from the page cache.
impl Extent {
    /// # Safety
    /// The memory must be valid for the extent's bytes.
    pub(super) unsafe fn write(&self, address: usize, uses_team: bool) -> Result<(), String> {
        let Store { files, folder, is_direct, asks_for_huge_pages, .. } = &*self.store;
        // A device is several times slower with scattered small pages. The pool reuses these.
        if asks_for_huge_pages.load(Relaxed) && !huge_pages::collapse(address..address + self.bytes)
        {
            asks_for_huge_pages.store(false, Relaxed);
        }
        // SAFETY: promised by the caller.
        let outcome = self.each_piece(uses_team && files.len() > 1, |it| unsafe {
            file::write(&files[it.file], it.offset, address + it.start, it.bytes, *is_direct)
        });
        let folder = folder.display();
        outcome.map_err(|error| format!("writing to a file in {folder} failed: {error}. {REMEDY}"))
    }

    /// # Safety
    /// The memory must be valid for the extent's bytes, and nothing else may use it.
    pub(super) unsafe fn read(&self, address: usize, uses_team: bool) -> Result<(), String> {
        let Store { files, folder, is_direct, read, missed, damage, .. } = &*self.store;
        let outcome = self.each_piece(uses_team, |it| {
            let before = file::bytes_from_devices();
            // SAFETY: promised by the caller, and each piece goes to one thread.
            unsafe {
                file::read(&files[it.file], it.offset, address + it.start, it.bytes, *is_direct)
            }?;
            missed.fetch_add(file::bytes_from_devices() - before, Relaxed);
            Ok(())
        });
        read.fetch_add(self.bytes, Relaxed);

        let describe = |error: io::Error| {
            format!("reading from a file in {} failed: {error}.", folder.display())
        };
        if !is_direct && let Err(error) = files.iter().try_for_each(file::check_write_back) {
            damage.get_or_init(|| describe(error));
        }
        outcome.map_err(describe)?;
        damage.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn is_direct(&self) -> bool {
        self.store.is_direct
    }

    fn each_piece(
        &self,
        uses_team: bool,
        work: impl Fn(Piece) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let (files, range) = (self.store.files.len(), self.offset..self.offset + self.bytes as u64);
        let is_shared =
            uses_team && stripes::is_worth_sharing(self.bytes) && fork::ancestors() == 0;
        if self.is_direct() || (files == 1 && !is_shared) {
            return work(Piece { file: 0, offset: self.offset, start: 0, bytes: self.bytes });
        }
        let (next, failure) = (AtomicUsize::new(0), OnceLock::new());
        let take_pieces = || {
            while let Some(piece) = stripes::piece(&range, next.fetch_add(1, Relaxed), files) {
                _ = work(piece).map_err(|error| failure.set(error));
            }
        };
        if is_shared {
            openmp::on_each_thread(take_pieces)
        } else {
            take_pieces()
        }
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        lock(&self.store.extents).give(self.offset, self.store.space_for(self.bytes));
    }
}
