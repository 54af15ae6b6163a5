//! Address space and pages.

use std::{mem, ptr};

pub(crate) const PAGE: usize = 4 << 10;
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Reserves `len` bytes of inaccessible address space on a huge-page boundary, for good.
pub(crate) fn reserve(len: usize) -> Option<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping at an address of the kernel's choice overlaps nothing.
    let start =
        unsafe { libc::mmap(ptr::null_mut(), len + HUGE_PAGE, libc::PROT_NONE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| (start as usize).next_multiple_of(HUGE_PAGE))
}

/// Makes reserved pages usable. The kernel refuses a size that it could never back.
///
/// # Safety
/// The range must lie in a reservation of the caller's.
pub(crate) unsafe fn commit(start: usize, len: usize) -> bool {
    // SAFETY: the caller owns the range, and access is only widened.
    unsafe { libc::mprotect(start as _, len, libc::PROT_READ | libc::PROT_WRITE) == 0 }
}

/// Hands back the whole pages within a range.
///
/// # Safety
/// The range must lie in a reservation of the caller's, and hold nothing that will be read again.
pub(crate) unsafe fn purge(start: usize, len: usize) {
    let (first, end) = (start.next_multiple_of(PAGE), (start + len) / PAGE * PAGE);
    if first < end {
        // SAFETY: the caller gives up the contents.
        unsafe { libc::madvise(first as _, end - first, libc::MADV_DONTNEED) };
    }
}

/// Asks for transparent huge pages in a range, or for none. The kernel may ignore it.
pub(crate) fn advise_huge_pages(start: usize, len: usize, wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: this advice changes neither contents nor access.
    unsafe { libc::madvise(start as _, len, advice) };
}

pub(crate) fn physical_memory() -> usize {
    sysconf(libc::_SC_PHYS_PAGES).saturating_mul(sysconf(libc::_SC_PAGESIZE))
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

fn sysconf(name: libc::c_int) -> usize {
    // SAFETY: it has no preconditions.
    unsafe { libc::sysconf(name) }.max(1) as usize
}
