//! A file, and the extents that blocks hold in it.
//!
//! After a `fork` two processes map the same extents, so the file is *sealed*: neither writes to it
//! again, and it goes when both have let go of its last extent.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::extents::Extents;
use super::folder::default_folder;
use crate::os::{file, pages};

static FORKS: AtomicU64 = AtomicU64::new(0);

/// The files that take new extents: one for each folder that has been named, and one for none.
#[derive(Default)]
pub struct Files(Vec<(Option<PathBuf>, Arc<PageFile>)>);

struct PageFile {
    file: File,
    folder: PathBuf,
    is_direct: bool,
    forks: u64,
    extents: Mutex<Extents>,
}

/// Gives its space back as it goes.
pub struct Extent {
    file: Arc<PageFile>,
    offset: u64,
    len: usize,
}

impl Files {
    pub fn take(&mut self, folder: Option<&Path>, len: usize) -> Result<Extent, String> {
        let file = match self.0.iter().find(|it| it.0.as_deref() == folder) {
            Some((_, file)) => file.clone(),
            None => {
                let file = Arc::new(PageFile::create(folder)?);
                self.0.push((folder.map(Path::to_path_buf), file.clone()));
                file
            }
        };
        let offset = file.extents().take(len as u64);
        Ok(Extent { file, offset, len })
    }

    /// Call it just before a `fork`, with no write under way.
    pub fn seal(&mut self) {
        FORKS.fetch_add(1, SeqCst);
        self.0.clear();
    }

    /// Takes out those that have no extents. Closing a large file is slow, so the caller does that.
    pub fn take_unused(&mut self) -> Self {
        Self(self.0.extract_if(.., |(_, file)| Arc::strong_count(file) == 1).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl PageFile {
    fn create(folder: Option<&Path>) -> Result<Self, String> {
        let folder = folder.map_or_else(default_folder, |folder| Ok(folder.into()))?;
        let file = tempfile::tempfile_in(&folder)
            .map_err(|error| format!("making a file in {} failed: {error}.", folder.display()))?;
        let (is_direct, forks) = (file::bypass_cache(&file), FORKS.load(SeqCst));
        Ok(Self { file, folder, is_direct, forks, extents: Mutex::default() })
    }

    /// Not for a sealed file, whose lock a thread may have had at the `fork`.
    fn extents(&self) -> MutexGuard<'_, Extents> {
        self.extents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Extent {
    pub fn is_sealed(&self) -> bool {
        self.file.forks != FORKS.load(SeqCst)
    }

    /// Writes pages to a place in the extent. An error names the folder.
    ///
    /// # Safety
    /// The pages must be readable, and not change meanwhile.
    pub unsafe fn write(&self, place: usize, pages: Range<usize>) -> Result<(), String> {
        let PageFile { file, folder, is_direct, .. } = &*self.file;
        // SAFETY: passed on from the caller.
        let written = unsafe { file::write(file, self.offset + place as u64, pages) };
        // The cache would hide a full disk, and hold the memory that this is meant to free.
        written
            .and_then(|()| if *is_direct { Ok(()) } else { file.sync_data() })
            .map_err(|error| format!("writing to a file in {} failed: {error}.", folder.display()))
    }

    /// # Safety
    /// The pages must be writable, and the caller's alone.
    pub unsafe fn read(&self, place: usize, pages: Range<usize>) -> io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { file::read(&self.file.file, self.offset + place as u64, pages) }
    }

    /// # Safety
    /// The pages must be the caller's, and it must hold their contents.
    pub unsafe fn map_over(&self, pages: &Range<usize>) -> io::Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { pages::map_file_over(pages, &self.file.file, self.offset) }
    }

    pub fn drop_cache(&self) {
        file::drop_cache(&self.file.file, self.offset, self.len);
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        self.drop_cache();
        if !self.is_sealed() {
            self.file.extents().give(self.offset, self.len as u64);
        }
    }
}
