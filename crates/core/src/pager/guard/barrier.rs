//! Barriers, and the system calls that they must not cut across.

use std::ops::Range;
use std::time::Duration;
use std::{io, mem, thread};

use super::ranges::{Listed, Ranges};
use crate::os::bell::Bell;
use crate::os::pages::{self, Access};

static BARRIERS: Ranges<1024> = Ranges::new();
/// The buffers of the system calls that are under way.
static IN_CALLS: Ranges<{ 1 << 15 }> = Ranges::new();
/// What a device may read or write at any time.
static REGISTERED: Ranges<{ 1 << 15 }> = Ranges::new();
static LIFTED: Bell = Bell::new();

const A_MOMENT: Duration = Duration::from_millis(1);

/// Whether the kernel or a device may be using these pages, so that they must stay as they are.
pub fn is_in_use(pages: &Range<usize>) -> bool {
    IN_CALLS.overlaps(pages) || REGISTERED.overlaps(pages)
}

/// While it lives, its pages do not change.
pub struct Barrier {
    listed: Option<Listed>,
    restricted: Vec<Range<usize>>,
}

impl Barrier {
    /// The pages can still be read. `None` if they are in use.
    ///
    /// # Safety
    /// The pages must stay mapped for as long as it lives, and be for reading and writing.
    pub unsafe fn raise(pages: &Range<usize>) -> io::Result<Option<Self>> {
        let Some(mut barrier) = Self::around(pages) else { return Ok(None) };
        // SAFETY: passed on from the caller.
        Ok(unsafe { barrier.restrict(pages, Access::READ) }?.then_some(barrier))
    }

    /// Has readers wait too. Says whether they will.
    pub fn close(&self) -> bool {
        // SAFETY: the range is listed, and no call is using it.
        self.restricted.iter().all(|it| unsafe { pages::protect(it, Access::empty()) }.is_ok())
    }

    /// No other thread can touch these blocks, and so none can bring their pages in. They are in
    /// rising order. It leaves out those that are in use.
    ///
    /// # Safety
    /// As for [`Self::raise`].
    pub unsafe fn brake(blocks: &[Range<usize>]) -> Option<Self> {
        let mut barrier = Self::around(&(blocks.first()?.start..blocks.last()?.end))?;
        for pages in blocks {
            // SAFETY: passed on from the caller.
            _ = unsafe { barrier.restrict(pages, Access::empty()) };
        }
        Some(barrier)
    }

    fn around(range: &Range<usize>) -> Option<Self> {
        Some(Self { listed: Some(BARRIERS.add(range)?), restricted: Vec::new() })
    }

    unsafe fn restrict(&mut self, pages: &Range<usize>, access: Access) -> io::Result<bool> {
        if is_in_use(pages) {
            return Ok(false);
        }
        // Even a failure may have changed some of the pages.
        self.restricted.push(pages.clone());
        // SAFETY: the range is listed, so whoever touches it waits. The caller promises the rest.
        unsafe { pages::protect(pages, access) }.map(|()| true)
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        for pages in &self.restricted {
            // Under `ulimit -d`, another thread may have taken the room for a moment.
            for _ in 0..1000 {
                // SAFETY: this is the access that they had.
                if unsafe { pages::protect(pages, Access::READ | Access::WRITE) }.is_ok() {
                    break;
                }
                thread::sleep(A_MOMENT);
            }
        }
        // The first ring tells a fault that is handled late from a real one.
        LIFTED.ring();
        self.listed = None;
        LIFTED.ring();
    }
}

/// Keeps barriers off a buffer, once any that is there has been lifted.
pub(super) fn announce(buffer: &Range<usize>) -> Option<Listed> {
    list_in(&IN_CALLS, buffer)
}

pub(super) fn register(buffer: &Range<usize>) {
    mem::forget(list_in(&REGISTERED, buffer));
}

pub(super) fn unregister(start: usize) {
    REGISTERED.remove(start);
}

fn list_in(set: &'static Ranges<{ 1 << 15 }>, buffer: &Range<usize>) -> Option<Listed> {
    let listed = set.add(buffer);
    while wait_at(buffer) {}
    listed
}

/// Says whether another thread had a barrier there. It may still have.
pub(super) fn wait_at(range: &Range<usize>) -> bool {
    let rings = LIFTED.rings();
    let is_raised = BARRIERS.overlaps_anothers(range);
    if is_raised {
        LIFTED.wait(rings, Duration::from_secs(1));
    }
    is_raised
}

/// Changes each time that a barrier is lifted.
pub(super) fn lifts() -> u32 {
    LIFTED.rings()
}

pub(super) fn forget_calls() {
    IN_CALLS.clear();
}
