//! Makes transparent huge pages on demand. None of this changes what memory holds.

use std::fs;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::{FRAME, HAS_HUGE_PAGES, advise, resident_bytes};

/// [`collapse`] would work even where the administrator has switched huge pages off.
pub(crate) fn are_allowed() -> bool {
    let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|it| !it.contains("[never]"))
}

/// Makes huge pages of the whole frames in a range that is in use, unless that would take more memory.
/// Says `false` if the kernel refuses, as before Linux 6.1. It makes no others there by itself.
pub(crate) fn collapse(range: Range<usize>) -> bool {
    const MADV_COLLAPSE: libc::c_int = 25;
    let frames = range.start.next_multiple_of(FRAME)..range.end / FRAME * FRAME;
    if frames.is_empty() || resident_bytes(frames.clone()) < frames.len() {
        return true;
    }
    HAS_HUGE_PAGES.store(true, Relaxed);
    // SAFETY: no advice here changes contents or access.
    unsafe {
        let are_huge = advise(&frames, libc::MADV_HUGEPAGE) && advise(&frames, MADV_COLLAPSE);
        advise(&frames, libc::MADV_NOHUGEPAGE);
        are_huge
    }
}
