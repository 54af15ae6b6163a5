//! Moves one block's pages out and in. Its address and its contents never change.
//!
//! A block that is out is a private mapping of a file, so the kernel serves any access to it. This
//! file alone keeps the rule that makes that safe: what is behind a block is replaced only under a
//! barrier, and only by the same bytes.

use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr, thread};

use super::disk::Extent;
use super::guard::Barrier;
use crate::os::memory;
use crate::os::pages::{self, Access, PageMap};
use crate::thresholds::LARGEST_WRITE;

/// What is behind a block's addresses.
#[derive(Clone)]
pub enum Backing {
    Memory,
    /// Our file, but for the pages that have been written to since.
    Extent(Arc<Extent>),
    /// Likewise a file that the program mapped.
    MappedFile,
}

pub enum Stay {
    /// A system call has the block.
    InUse,
    Failed(String),
}

pub struct Moved {
    pub backing: Backing,
    pub written: usize,
    /// Where the block's former pages are now, for the caller to reuse or unmap.
    pub spare: Option<usize>,
}

/// Frees the pages. After an error nothing has changed. `is_own` says that they are one mapping of
/// ours.
///
/// # Safety
/// The pages must have this backing, stay mapped, and be moved by no other thread. No `fork` may
/// happen meanwhile.
pub unsafe fn move_out(
    pages: &Range<usize>,
    backing: &Backing,
    is_own: bool,
    new_extent: impl FnOnce() -> Result<Extent, String>,
) -> Result<Moved, Stay> {
    // SAFETY: promised by the caller.
    let barrier = unsafe { Barrier::raise(pages) }.map_err(refused)?.ok_or(Stay::InUse)?;
    let changed = match backing {
        Backing::Memory => vec![pages.clone()],
        _ => changed_runs(pages),
    };
    let own = match backing {
        Backing::Extent(extent) => Some(extent),
        _ => None,
    };
    if changed.is_empty() || own.is_some_and(|extent| !extent.is_sealed()) {
        // SAFETY: nothing can write to the pages, and the file has them all before they go.
        unsafe {
            if let Some(extent) = own {
                let write = |run: &Range<usize>| extent.write(run.start - pages.start, run.clone());
                changed.iter().try_for_each(write).map_err(Stay::Failed)?;
            }
            pages::unlock(pages);
            pages::discard(pages).map_err(refused)?;
        }
        own.inspect(|extent| extent.drop_cache());
        let written = changed.iter().map(Range::len).sum();
        return Ok(Moved { backing: backing.clone(), written, spare: None });
    }
    let extent = new_extent().map_err(Stay::Failed)?;
    for start in pages.clone().step_by(LARGEST_WRITE) {
        let piece = start..pages.end.min(start + LARGEST_WRITE);
        // SAFETY: nothing can write to the pages.
        unsafe { extent.write(start - pages.start, piece.clone()) }.map_err(Stay::Failed)?;
        // Copying from another file has read the piece in.
        let next_change = changed.get(changed.partition_point(|run| run.end <= piece.start));
        if next_change.is_none_or(|run| run.start >= piece.end) {
            // SAFETY: no page of it differs from that file.
            _ = unsafe { pages::discard(&piece) };
        }
    }
    extent.drop_cache();
    let is_reusable = is_own && matches!(backing, Backing::Memory) && barrier.close();
    // SAFETY: nothing can access the pages until the extent, which has their contents, is mapped,
    // or they are back.
    let spare = unsafe {
        let spare = is_reusable.then(|| pages::take_pages(pages)).flatten();
        if let Err(error) = extent.map_over(pages) {
            // The kernel's limit on mappings may refuse this too, until another thread unmaps one.
            while spare.is_some_and(|spare| pages::move_over(pages, spare).is_err()) {
                thread::yield_now();
            }
            return Err(refused(error));
        }
        spare
    };
    // SAFETY: nothing else knows of the spare pages.
    let reopen = |&start: &usize| unsafe { reopen(start..start + pages.len()) };
    Ok(Moved {
        backing: Backing::Extent(Arc::new(extent)),
        written: pages.len(),
        spare: spare.filter(reopen),
    })
}

/// Makes the pages writable, or else unmaps them.
unsafe fn reopen(pages: Range<usize>) -> bool {
    // SAFETY: the caller owns them.
    unsafe {
        let is_open = pages::protect(&pages, Access::READ | Access::WRITE).is_ok();
        if !is_open {
            memory::release(pages);
        }
        is_open
    }
}

fn refused(error: io::Error) -> Stay {
    Stay::Failed(format!("the kernel would not change a mapping: {error}. See vm.max_map_count."))
}

/// How a block comes in.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    /// It stays a mapping of its file, so that it can leave again without a write.
    Map,
    /// Into new memory, past the page cache. Writing to a mapping would copy it a page at a time.
    Read,
    /// Into new memory, from the mapping, which is resident already.
    Copy,
}

/// Makes the pages resident, and returns their new backing.
///
/// # Safety
/// As for [`move_out`]. `spare` is as many pages that the caller gives up, unless the way is to
/// map.
pub unsafe fn bring_in(
    pages: &Range<usize>,
    backing: &Backing,
    way: Way,
    spare: Option<usize>,
) -> Backing {
    let extent = match backing {
        Backing::Extent(extent) if way == Way::Read => Some(&**extent),
        _ => None,
    };
    // Moving them first shows that they are one mapping, or the move over the block could fail
    // halfway.
    // SAFETY: they are ours.
    let reused = spare.and_then(|start| unsafe {
        let spare = start..start + pages.len();
        (pages::take_pages(&spare), memory::release(spare)).0
    });
    if way != Way::Map
        && let Some(copy) = reused.or_else(|| pages::map(pages.len()))
    {
        // SAFETY: passed on from the caller, and the copy is ours.
        unsafe {
            if replace_by_copy(pages, extent, copy).is_some() {
                return Backing::Memory;
            }
            memory::release(copy..copy + pages.len());
        }
    }
    pages::populate(pages);
    backing.clone()
}

unsafe fn replace_by_copy(
    pages: &Range<usize>,
    extent: Option<&Extent>,
    copy: usize,
) -> Option<()> {
    // SAFETY: under the barrier, the extent and the changed pages together are the contents.
    unsafe {
        extent.map(|extent| extent.read(0, copy..copy + pages.len())).transpose().ok()?;
        let _barrier = Barrier::raise(pages).ok()??;
        for run in if extent.is_some() { changed_runs(pages) } else { vec![pages.clone()] } {
            let target = copy + (run.start - pages.start);
            ptr::copy_nonoverlapping(run.start as *const u8, target as *mut u8, run.len());
        }
        pages::move_over(pages, copy).ok()
    }
}

/// The pages of a mapped file that may differ from it.
fn changed_runs(pages: &Range<usize>) -> Vec<Range<usize>> {
    let runs = PageMap::open().and_then(|map| map.private_runs(pages));
    runs.unwrap_or_else(|_| vec![pages.clone()])
}
