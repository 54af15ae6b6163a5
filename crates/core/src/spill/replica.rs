//! A storage's bytes on the host: in pinned memory while that has room, and otherwise in a file.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::pinned::Pinned;
use super::refuge::{Failed, Refuge};
use super::storage::{Buffer, Storage};
use crate::os::memory::{self, PAGE};
use crate::os::pages;
use crate::pager::{self, Extent};
use crate::thresholds::FILE_BUFFER;

/// It has one transfer at a time, which must finish before it is dropped.
pub(super) struct Replica<S: Storage> {
    pub(super) bytes: usize,
    source: S::Source,
    place: Place<S>,
}

enum Place<S: Storage> {
    Pinned(Pinned<S>),
    /// Its transfers have finished by the time that they return.
    File(Extent),
}

impl<S: Storage> Replica<S> {
    /// It holds nothing yet. No lock of ours may be held.
    pub(super) fn new(
        refuge: &Arc<Refuge>,
        source: S::Source,
        bytes: usize,
    ) -> Result<Self, Failed> {
        match Pinned::new(refuge, source, bytes) {
            Some(pinned) => Ok(Self { bytes, source, place: Place::Pinned(pinned) }),
            None => Self::in_file(refuge, source, bytes),
        }
    }

    /// Likewise.
    pub(super) fn in_file(
        refuge: &Refuge,
        source: S::Source,
        bytes: usize,
    ) -> Result<Self, Failed> {
        let extent = pager::take_extent(refuge.folder.as_deref(), bytes.next_multiple_of(PAGE));
        Ok(Self { bytes, source, place: Place::File(extent.map_err(Failed::Host)?) })
    }

    pub(super) fn is_pinned(&self) -> bool {
        matches!(self.place, Place::Pinned(_))
    }

    /// Starts to copy the bytes from the device.
    ///
    /// # Safety
    /// As for [`Buffer::start_filling`].
    pub(super) unsafe fn write(&mut self, address: usize) -> Result<(), Failed> {
        let source = self.source;
        // SAFETY: passed on from the caller. Each copy with a staging buffer finishes at once.
        unsafe {
            match &mut self.place {
                Place::Pinned(pinned) => pinned.start(|it, at| it.start_filling(address + at)),
                Place::File(extent) => fill(extent, self.bytes, |at, staged| {
                    let mut buffer = S::borrow(source, staged);
                    buffer.start_filling(address + at).and(buffer.finish()).map_err(Failed::Copy)
                }),
            }
        }
    }

    /// Starts to copy the bytes back. The write must have succeeded.
    ///
    /// # Safety
    /// As for [`Buffer::start_returning`].
    pub(super) unsafe fn read(&mut self, address: usize) -> Result<(), Failed> {
        let source = self.source;
        // SAFETY: as above.
        unsafe {
            match &mut self.place {
                Place::Pinned(pinned) => pinned.start(|it, at| it.start_returning(address + at)),
                Place::File(extent) => in_stages(self.bytes, |at, staged| {
                    let unread = |error| Failed::Copy(format!("reading its file failed: {error}."));
                    extent.read(at, whole_pages(&staged)).map_err(unread)?;
                    let mut buffer = S::borrow(source, staged);
                    buffer.start_returning(address + at).and(buffer.finish()).map_err(Failed::Copy)
                }),
            }
        }
    }

    pub(super) fn finish(&mut self) -> Result<(), Failed> {
        match &mut self.place {
            Place::Pinned(pinned) => pinned.finish(),
            Place::File(_) => Ok(()),
        }
    }

    /// Gives its bytes to a new replica in a file, if it is pinned and has finished, and changes
    /// places with that.
    pub(super) fn move_to(&mut self, file: &mut Self) -> Result<(), Failed> {
        let (Place::Pinned(pinned), Place::File(extent)) = (&self.place, &file.place) else {
            return Ok(());
        };
        if self.bytes == file.bytes {
            fill(extent, self.bytes, |at, staged| {
                for (offset, piece) in pinned.pieces() {
                    let shared = at.max(offset)..(at + staged.len()).min(offset + piece.len());
                    if !shared.is_empty() {
                        let from = (piece.start + shared.start - offset) as *const u8;
                        let to = (staged.start + shared.start - at) as *mut u8;
                        // SAFETY: the part lies within both, and both are ours.
                        unsafe { ptr::copy_nonoverlapping(from, to, shared.len()) };
                    }
                }
                Ok(())
            })?;
            std::mem::swap(self, file);
        }
        Ok(())
    }
}

/// Writes what `stage` puts in each staging buffer.
fn fill(
    extent: &Extent,
    bytes: usize,
    mut stage: impl FnMut(usize, Range<usize>) -> Result<(), Failed>,
) -> Result<(), Failed> {
    in_stages(bytes, |at, staged| {
        stage(at, staged.clone())?;
        // SAFETY: the buffer is ours, and ends with a whole page.
        unsafe { extent.write(at, whole_pages(&staged)) }.map_err(Failed::Host)
    })
    .inspect(|()| extent.drop_cache())
}

/// Gives `work` each offset in turn, with host memory for the bytes from there on.
fn in_stages(
    bytes: usize,
    mut work: impl FnMut(usize, Range<usize>) -> Result<(), Failed>,
) -> Result<(), Failed> {
    let len = bytes.next_multiple_of(PAGE).min(FILE_BUFFER);
    let start = pages::map(len).ok_or_else(|| Failed::Host("the host is out of memory.".into()))?;
    let outcome =
        (0..bytes).step_by(len).try_for_each(|at| work(at, start..start + len.min(bytes - at)));
    // SAFETY: it was mapped above, and `work` keeps nothing of it.
    unsafe { memory::release(start..start + len) };
    outcome
}

fn whole_pages(staged: &Range<usize>) -> Range<usize> {
    staged.start..staged.end.next_multiple_of(PAGE)
}
