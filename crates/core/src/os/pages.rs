//! Changes what is behind a range of addresses, and asks the kernel what is there.
//!
//! Every range is of whole pages. These calls go straight to the kernel, as those in `file` do.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use rustix::mm::MprotectFlags as Access;
use rustix::mm::{
    Advice, MapFlags, MremapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, mremap_fixed, munlock,
};

use super::memory::{self, FRAME, PAGE, advise};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const IN_PLACE: MapFlags = MapFlags::PRIVATE.union(MapFlags::FIXED);

/// New zeroed memory, in huge pages where it is large enough. They fault and transfer far faster.
pub fn map(len: usize) -> Option<usize> {
    let pages = memory::reserve(len, alignment(len))?;
    // SAFETY: the reservation is new, and ours.
    unsafe {
        if protect(&pages, Access::READ | Access::WRITE).is_err() {
            memory::release(pages);
            return None;
        }
        if len >= FRAME {
            _ = advise(&pages, Advice::LinuxHugepage);
        }
    }
    Some(pages.start)
}

/// # Safety
/// The range must be the caller's, who answers for any access that this forbids.
pub unsafe fn protect(pages: &Range<usize>, access: Access) -> io::Result<()> {
    // SAFETY: promised by the caller.
    Ok(unsafe { mprotect(pages.start as _, pages.len(), access) }?)
}

/// Puts a private mapping of the file in the range's place, in one step.
///
/// # Safety
/// The range must be the caller's, and the file must hold its contents.
pub unsafe fn map_file_over(pages: &Range<usize>, file: &File, offset: u64) -> io::Result<()> {
    // SAFETY: promised by the caller.
    unsafe { mmap(pages.start as _, pages.len(), READ_WRITE, IN_PLACE, file, offset) }?;
    Ok(())
}

/// Puts zeroed memory in the range's place, in one step.
///
/// # Safety
/// The range must be the caller's, and hold nothing that will be read again.
pub unsafe fn map_zeros_over(pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: promised by the caller.
    unsafe {
        mmap_anonymous(pages.start as _, pages.len(), READ_WRITE, IN_PLACE)?;
        _ = advise(pages, Advice::LinuxNoHugepage);
    }
    Ok(())
}

/// Moves the mapping at `source` to the range, in one step.
///
/// # Safety
/// Both must be the caller's, and `source` one mapping that holds the range's contents.
pub unsafe fn move_over(pages: &Range<usize>, source: usize) -> io::Result<()> {
    let (len, target) = (pages.len(), pages.start as _);
    // SAFETY: promised by the caller.
    unsafe { mremap_fixed(source as _, len, len, MremapFlags::MAYMOVE, target) }?;
    Ok(())
}

/// Moves a mapping's pages to a new address, and returns that. The range stays mapped, and empty.
/// It fails before Linux 5.7, and for a range that is several mappings.
///
/// # Safety
/// The range must be the caller's anonymous memory, which nothing may access until it is replaced.
pub unsafe fn take_pages(pages: &Range<usize>) -> Option<usize> {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    if HAS_FAILED.load(Relaxed) {
        return None;
    }
    let (len, flags) = (pages.len(), MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP);
    let target = memory::reserve(len, alignment(len))?.start;
    // SAFETY: promised by the caller, and the reservation is ours.
    let has_moved = unsafe { mremap_fixed(pages.start as _, len, len, flags, target as _) }.is_ok();
    // A failure loses the reservation, since the kernel may have unmapped it and given it to
    // another.
    HAS_FAILED.fetch_or(!has_moved, Relaxed);
    has_moved.then_some(target)
}

fn alignment(len: usize) -> usize {
    if len >= FRAME { FRAME } else { PAGE }
}

/// Has a private mapping show its file again.
///
/// # Safety
/// The range must be the caller's, and the file must hold its contents.
pub unsafe fn discard(pages: &Range<usize>) -> io::Result<()> {
    // SAFETY: promised by the caller.
    unsafe { advise(pages, Advice::LinuxDontNeed) }
}

/// Undoes `mlock`, with which [`discard`] would fail.
pub fn unlock(pages: &Range<usize>) {
    // SAFETY: it changes neither contents nor access.
    _ = unsafe { munlock(pages.start as _, pages.len()) };
}

/// Reads a mapped file's pages in now. Before Linux 5.14, they come as they are used.
pub fn populate(pages: &Range<usize>) {
    // SAFETY: no advice here changes contents or access.
    unsafe {
        _ = advise(pages, Advice::LinuxHugepage);
        _ = advise(pages, Advice::LinuxPopulateRead);
    }
}

/// This process's page tables. A sandbox may hide them.
pub struct PageMap(File);

impl PageMap {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const OF_A_FILE: u64 = 1 << 61;

    pub fn open() -> io::Result<Self> {
        File::open("/proc/self/pagemap").map(Self)
    }

    pub fn present_bytes(&self, pages: &Range<usize>) -> io::Result<usize> {
        let mut bytes = 0;
        self.each(pages, |_, entry| bytes += PAGE * usize::from(entry & Self::PRESENT != 0))?;
        Ok(bytes)
    }

    /// The runs of pages that are the process's own. In a mapped file, those have been written to.
    pub fn private_runs(&self, pages: &Range<usize>) -> io::Result<Vec<Range<usize>>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        self.each(pages, |page, entry| {
            if entry & (Self::PRESENT | Self::SWAPPED) != 0 && entry & Self::OF_A_FILE == 0 {
                match runs.last_mut() {
                    Some(run) if run.end == page => run.end += PAGE,
                    _ => runs.push(page..page + PAGE),
                }
            }
        })?;
        Ok(runs)
    }

    fn each(&self, pages: &Range<usize>, mut visit: impl FnMut(usize, u64)) -> io::Result<()> {
        const BATCH: usize = 1024;
        let mut entries = [0u64; BATCH];
        for start in pages.clone().step_by(BATCH * PAGE) {
            let count = ((pages.end - start) / PAGE).min(BATCH);
            let buffer = ptr::from_mut(&mut entries) as usize;
            // SAFETY: the array is ours, and has room for this many.
            unsafe {
                super::file::read(&self.0, (start / PAGE * 8) as u64, buffer..buffer + count * 8)
            }?;
            (start..).step_by(PAGE).zip(&entries[..count]).for_each(|(page, &it)| visit(page, it));
        }
        Ok(())
    }
}
