//! Address space and pages, small and huge.

use std::ops::Range;
use std::{io, ptr};

use rustix::io::Errno;
use rustix::mm::{
    Advice, MapFlags, MremapFlags, ProtFlags, madvise, mmap_anonymous, mremap_fixed, munmap,
};
use rustix::process::{Resource, getrlimit};

/// x86-64 has no other size.
pub const PAGE: usize = 4096;
/// What one page table maps, and the size of a huge page.
pub const FRAME: usize = 2 << 20;

const NO_ACCESS: ProtFlags = ProtFlags::empty();

/// The whole units that lie in `range`. It may be empty.
#[inline]
pub fn inward(range: &Range<usize>, unit: usize) -> Range<usize> {
    let start = range.start.next_multiple_of(unit);
    start..start.max(range.end / unit * unit)
}

/// The whole units that `range` touches.
#[inline]
pub fn outward(range: &Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit * unit..range.end.next_multiple_of(unit)
}

/// Reserves `len` bytes of inaccessible address space, at a multiple of `alignment`.
pub fn reserve(len: usize, alignment: usize) -> Option<Range<usize>> {
    let padded = len.checked_add(alignment)?;
    // SAFETY: a new anonymous mapping at an address of the kernel's choice overlaps nothing.
    let base = unsafe { mmap_anonymous(ptr::null_mut(), padded, NO_ACCESS, MapFlags::PRIVATE) };
    let base = base.ok()? as usize;
    // The kernel maps downwards, so the highest choice often adjoins the last reservation.
    let start = (base + alignment) / alignment * alignment;
    // SAFETY: both ends are parts of the new mapping that nothing has seen.
    unsafe {
        release(base..start);
        release(start + len..base + padded);
    }
    Some(start..start + len)
}

/// Ends a reservation, or a part of one.
///
/// # Safety
/// The range must be the caller's, and is not to be used again unless this fails.
pub unsafe fn release(range: Range<usize>) -> bool {
    // SAFETY: the caller gives up the range.
    range.is_empty() || unsafe { munmap(range.start as _, range.len()).is_ok() }
}

/// Makes reserved pages usable. The kernel refuses a size that it could never back.
///
/// They get no huge pages unasked, with which one write would make a whole frame resident, and the
/// kernel would refill in the background what [`purge`] gave back.
///
/// # Safety
/// The range must lie in a reservation of the caller's.
pub unsafe fn commit(range: Range<usize>) -> bool {
    // SAFETY: the caller owns the range. Access is only widened, and the advice changes no
    // contents.
    unsafe {
        _ = advise(&range, Advice::LinuxNoHugepage);
        libc::mprotect(range.start as _, range.len(), libc::PROT_READ | libc::PROT_WRITE) == 0
    }
}

/// Makes a range merely reserved again, so that it counts against no limit on committed memory.
///
/// # Safety
/// As for [`purge`].
pub unsafe fn decommit(range: Range<usize>) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED;
    // SAFETY: the caller gives up the contents, and the range is replaced in one step.
    unsafe { mmap_anonymous(range.start as _, range.len(), NO_ACCESS, flags) }.is_ok()
}

/// Hands back whole pages, even if their last user left them locked.
///
/// # Safety
/// The range must lie in a reservation of the caller's, and hold nothing that will be read again.
pub unsafe fn purge(range: Range<usize>) -> bool {
    // SAFETY: the caller gives up the contents.
    let discard = || unsafe { advise(&range, Advice::LinuxDontNeed).is_ok() };
    // SAFETY: unlocking changes neither contents nor access.
    let unlock = || unsafe { libc::munlock(range.start as _, range.len()) == 0 };
    // The kernel would round the end up.
    if !range.start.is_multiple_of(PAGE) || !range.end.is_multiple_of(PAGE) {
        return false;
    }
    discard() || unlock() && discard()
}

pub enum MoveError {
    /// Nothing has changed.
    Unsupported,
    /// The source is as it was, but the target may have been unmapped for a moment.
    TargetLost,
}

/// Gives one frame's pages to another by moving their page table. The source stays mapped, so that
/// no other thread's mapping can land there.
///
/// # Safety
/// Both frames must be committed and the caller's, and hold nothing that will be read again.
pub unsafe fn move_frame(source: usize, target: usize) -> Result<(), MoveError> {
    let flags = MremapFlags::MAYMOVE | MremapFlags::DONTUNMAP;
    // SAFETY: the caller gives up the contents of both.
    match unsafe { mremap_fixed(source as _, FRAME, FRAME, flags, target as _) } {
        Ok(_) => return Ok(()),
        Err(Errno::INVAL) => return Err(MoveError::Unsupported),
        Err(_) => {}
    }
    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
    // SAFETY: this maps the target again only if nothing is there.
    _ = unsafe { mmap_anonymous(target as _, FRAME, NO_ACCESS, flags) };
    Err(MoveError::TargetLost)
}

/// How many bytes of a mapped range of whole pages are in memory. All, if the kernel will not say.
pub fn resident_bytes(range: Range<usize>) -> usize {
    const BATCH: usize = 4096;
    let count = |start: usize| {
        let (len, mut pages) = ((range.end - start).min(BATCH * PAGE), [0u8; BATCH]);
        // SAFETY: the kernel writes one byte for each page, and there are at most `BATCH`.
        if unsafe { libc::mincore(start as _, len, pages.as_mut_ptr()) } != 0 {
            return len;
        }
        pages.iter().map(|state| usize::from(state & 1)).sum::<usize>() * PAGE
    };
    range.clone().step_by(BATCH * PAGE).map(count).sum()
}

pub fn address_space_is_limited() -> bool {
    getrlimit(Resource::As).current.is_some()
}

/// Whether `ulimit -v` or `ulimit -d` is set. Both count a mapping, whether or not it is in memory.
pub fn mappings_are_limited() -> bool {
    address_space_is_limited() || getrlimit(Resource::Data).current.is_some()
}

/// Hands back the free pages that glibc keeps in the middle of its heaps.
pub fn trim_malloc() {
    // SAFETY: it has no preconditions.
    unsafe { libc::malloc_trim(0) };
}

/// # Safety
/// The caller must be entitled to whatever the advice does to the range.
pub(super) unsafe fn advise(range: &Range<usize>, advice: Advice) -> io::Result<()> {
    // SAFETY: passed on from the caller.
    Ok(unsafe { madvise(range.start as _, range.len(), advice) }?)
}
