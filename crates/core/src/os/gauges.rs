//! Figures that a process keeps up to date in a shared page, for a supervisor to read.
//!
//! The supervisor reads them together with `/proc`, and can still do so once the process is dead.

use std::fs::File;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::munmap;

use super::file::map_shared;
use super::process::at_every_fork;

/// Bytes. Zeros are valid, as is anything that the other process may write.
#[repr(C)]
pub struct Gauges {
    pub tensors: Level,
    pub arrays: Level,
    /// The part of the tensors that is in mappings of files, because of paging.
    pub paged: AtomicUsize,
    pub imports: AtomicUsize,
}

#[repr(C)]
pub struct Level {
    now: AtomicUsize,
    /// Since it was last taken.
    highest: AtomicUsize,
}

/// A mapping of some process's gauges.
pub struct GaugePage(NonNull<Gauges>);

// SAFETY: all that it points to is atomic.
unsafe impl Send for GaugePage {}
// SAFETY: as above.
unsafe impl Sync for GaugePage {}

static OWN: AtomicPtr<Gauges> = AtomicPtr::new(ptr::null_mut());

at_every_fork!(None, None, Some(forget_the_parents));

extern "C" fn forget_the_parents() {
    OWN.store(ptr::null_mut(), Relaxed);
}

/// `None` until [`show`] has been called in this process.
pub fn own() -> Option<&'static Gauges> {
    // SAFETY: the page is never unmapped.
    unsafe { OWN.load(Relaxed).as_ref() }
}

/// Gives this process gauges. Returns the file that they are in.
pub fn show() -> io::Result<File> {
    let file = File::from(memfd_create("gauges", MemfdFlags::CLOEXEC)?);
    file.set_len(size_of::<Gauges>() as u64)?;
    OWN.store(std::mem::ManuallyDrop::new(GaugePage::map(&file)?).0.as_ptr(), Relaxed);
    Ok(file)
}

impl GaugePage {
    pub fn map(file: &File) -> io::Result<Self> {
        let page = map_shared(file, "a page of gauges")?;
        NonNull::new(page).map(Self).ok_or(io::ErrorKind::Other.into())
    }

    pub fn gauges(&self) -> &Gauges {
        // SAFETY: the file is as long as they are, and any bytes are valid.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for GaugePage {
    fn drop(&mut self) {
        // SAFETY: it is this value's own mapping, and nothing borrows it any more.
        _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<Gauges>()) };
    }
}

impl Level {
    pub fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub fn set(&self, bytes: usize) {
        self.now.store(bytes, Relaxed);
        self.highest.fetch_max(bytes, Relaxed);
    }

    pub fn raise_to(&self, bytes: usize) {
        if bytes > self.now() {
            self.set(bytes);
        }
    }

    pub fn take_highest(&self) -> usize {
        self.highest.swap(self.now(), Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_each_spike_once() {
        let reader = GaugePage::map(&show().unwrap()).unwrap();
        [9, 2].into_iter().for_each(|bytes| own().unwrap().arrays.set(bytes));
        assert_eq!([0; 2].map(|_| reader.gauges().arrays.take_highest()), [9, 2]);
    }
}
