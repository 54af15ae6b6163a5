//! Address space and pages.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, mem, ptr};

pub(crate) const PAGE: usize = 4096;
/// What one page table maps, and the size of a huge page.
pub(crate) const FRAME: usize = 2 << 20;

/// Whether any have been asked for.
pub(super) static HAS_HUGE_PAGES: AtomicBool = AtomicBool::new(false);

const ANONYMOUS: libc::c_int = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;

/// Reserves `len` bytes of inaccessible address space, at a multiple of `alignment`.
pub(crate) fn reserve(len: usize, alignment: usize) -> Option<Range<usize>> {
    let padded = len.checked_add(alignment)?;
    // SAFETY: a new anonymous mapping at an address of the kernel's choice overlaps nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), padded, libc::PROT_NONE, ANONYMOUS, -1, 0) };
    if base == libc::MAP_FAILED {
        return None;
    }
    // The kernel maps downwards, so the highest choice often adjoins the last reservation.
    let base = base as usize;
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
pub(crate) unsafe fn release(range: Range<usize>) -> bool {
    // SAFETY: the caller gives up the range.
    range.is_empty() || unsafe { libc::munmap(range.start as _, range.len()) == 0 }
}

/// Makes reserved pages usable. The kernel refuses a size that it could never back.
///
/// They get no huge pages unasked, with which one write would make a whole frame resident, and the
/// kernel would refill in the background what [`purge`] gave back.
///
/// # Safety
/// The range must lie in a reservation of the caller's.
pub(crate) unsafe fn commit(range: Range<usize>) -> bool {
    // SAFETY: the caller owns the range. Access is only widened, and the advice changes no contents.
    unsafe {
        advise(&range, libc::MADV_NOHUGEPAGE);
        libc::mprotect(range.start as _, range.len(), libc::PROT_READ | libc::PROT_WRITE) == 0
    }
}

/// Makes a range merely reserved again, so that it counts against no limit on committed memory.
///
/// # Safety
/// As for [`purge`].
pub(crate) unsafe fn decommit(range: Range<usize>) -> bool {
    let flags = ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the caller gives up the contents, and the range is replaced in one step.
    unsafe {
        libc::mmap(range.start as _, range.len(), libc::PROT_NONE, flags, -1, 0) != libc::MAP_FAILED
    }
}

/// Hands back whole pages, even if their last user left them locked.
///
/// # Safety
/// The range must lie in a reservation of the caller's, and hold nothing that will be read again.
pub(crate) unsafe fn purge(range: Range<usize>) -> bool {
    // SAFETY: the caller gives up the contents.
    let discard = || unsafe { advise(&range, libc::MADV_DONTNEED) };
    // SAFETY: unlocking changes neither contents nor access.
    let unlock = || unsafe { libc::munlock(range.start as _, range.len()) == 0 };
    // The kernel would round the end up to one of its own pages, which may be larger than ours.
    let page = page_size();
    if !range.start.is_multiple_of(page) || !range.end.is_multiple_of(page) {
        return false;
    }
    if HAS_HUGE_PAGES.load(Relaxed) {
        split_huge_pages_at_ends(&range);
    }
    discard() || unlock() && discard()
}

/// The kernel would keep the purged part of a huge page until memory ran short.
fn split_huge_pages_at_ends(pages: &Range<usize>) {
    let ends = [(pages.start, pages.start), (pages.end, pages.end - PAGE)];
    for (_, page) in ends.into_iter().filter(|(end, _)| !end.is_multiple_of(FRAME)) {
        // SAFETY: the advice only marks the page as unlikely to be used, which takes a split.
        unsafe { advise(&(page..page + PAGE), libc::MADV_COLD) };
    }
}

pub(crate) enum MoveError {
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
pub(crate) unsafe fn move_frame(source: usize, target: usize) -> Result<(), MoveError> {
    let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP;
    let target = target as *mut libc::c_void;
    // SAFETY: the caller gives up the contents of both.
    if unsafe { libc::mremap(source as _, FRAME, FRAME, flags, target) } == target {
        return Ok(());
    }
    if io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL) {
        return Err(MoveError::Unsupported);
    }
    // SAFETY: this maps the target again only if nothing is there.
    unsafe {
        libc::mmap(target, FRAME, libc::PROT_NONE, ANONYMOUS | libc::MAP_FIXED_NOREPLACE, -1, 0)
    };
    Err(MoveError::TargetLost)
}

/// How many bytes of a mapped range of whole pages are in memory. All, if the kernel will not say.
pub(crate) fn resident_bytes(range: Range<usize>) -> usize {
    const BATCH: usize = 4096;
    let page = page_size();
    let count = |start: usize| {
        let (len, mut pages) = ((range.end - start).min(BATCH * page), [0u8; BATCH]);
        // SAFETY: the kernel writes one byte for each page, and there are at most `BATCH`.
        if unsafe { libc::mincore(start as _, len, pages.as_mut_ptr()) } != 0 {
            return len;
        }
        pages.iter().map(|state| usize::from(state & 1)).sum::<usize>() * page
    };
    range.clone().step_by(BATCH * page).map(count).sum()
}

pub(crate) fn address_space_is_limited() -> bool {
    // SAFETY: `rlimit` is plain integers, and `getrlimit` only writes to it.
    unsafe {
        let mut limit: libc::rlimit = mem::zeroed();
        libc::getrlimit(libc::RLIMIT_AS, &mut limit) == 0 && limit.rlim_cur != libc::RLIM_INFINITY
    }
}

/// Hands back the free pages that glibc keeps in the middle of its heaps.
pub(crate) fn trim_malloc() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// # Safety
/// The caller must be entitled to whatever the advice does to the range.
pub(super) unsafe fn advise(range: &Range<usize>, advice: libc::c_int) -> bool {
    // SAFETY: passed on from the caller.
    unsafe { libc::madvise(range.start as _, range.len(), advice) == 0 }
}

fn page_size() -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.max(1) as usize
}
