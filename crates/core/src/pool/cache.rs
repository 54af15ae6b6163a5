//! Each thread's stacks of free small blocks: no lock and no atomics.

use std::cell::Cell;
use std::{mem, ptr};

use super::heap;
use super::slabs::{CLASSES, class_size};
use crate::thresholds::CACHED_BYTES_PER_CLASS;

const MAX_DEPTH: usize = 30;

struct Stack {
    len: usize,
    depth: usize,
    blocks: [usize; MAX_DEPTH],
}

type Cache = [Stack; CLASSES];

/// Owns the cache. It is apart from the pointer so that the fast path tests no destructor state.
struct Keeper;

thread_local! {
    static CACHE: Cell<*mut Cache> = const { Cell::new(ptr::null_mut()) };
    static KEEPER: Keeper = const { Keeper };
}

impl Drop for Keeper {
    fn drop(&mut self) {
        flush();
        let cache = CACHE.replace(ptr::null_mut());
        if !cache.is_null() {
            // SAFETY: `create` boxed it, and the only pointer to it is gone.
            drop(unsafe { Box::from_raw(cache) });
        }
    }
}

#[inline]
fn stack<'a>(class: usize) -> Option<&'a mut Stack> {
    // SAFETY: the cache is this thread's, and no caller holds a stack while it asks for one again.
    unsafe { CACHE.get().as_mut() }.map(|cache| &mut cache[class])
}

#[inline]
pub(super) fn take(class: usize) -> Option<usize> {
    match stack(class) {
        Some(stack) if stack.len > 0 => Some(stack.pop()),
        _ => refill(class),
    }
}

/// # Safety
/// `block` must be a block of `class` that the caller gives up.
#[inline]
pub(super) unsafe fn give(class: usize, block: usize) {
    match stack(class) {
        Some(stack) if stack.len < stack.depth => stack.push(block),
        // SAFETY: passed on from the caller.
        _ => unsafe { spill(class, block) },
    }
}

/// Gives this thread's cached blocks back to their slabs.
pub(super) fn flush() {
    for class in 0..CLASSES {
        if let Some(stack) = stack(class) {
            stack.shrink_to(0);
        }
    }
}

#[cold]
fn refill(class: usize) -> Option<usize> {
    create();
    let mut heap = heap::lock();
    if let Some(stack) = stack(class) {
        while stack.len < stack.depth / 2 {
            let Some(block) = heap.take_small(class) else { break };
            stack.push(block);
        }
    }
    heap.take_small(class)
}

#[cold]
unsafe fn spill(class: usize, block: usize) {
    create();
    match stack(class) {
        Some(stack) => {
            stack.shrink_to(stack.depth / 2);
            stack.push(block);
        }
        // SAFETY: passed on from the caller.
        None => heap::freeing(|heap| unsafe { heap.store.give_small(block) }),
    }
}

/// Does nothing on a thread that is ending, which then goes to the heap for every block.
fn create() {
    if CACHE.get().is_null() && KEEPER.try_with(|_| ()).is_ok() {
        let cache: Cache = std::array::from_fn(|class| Stack {
            len: 0,
            depth: (CACHED_BYTES_PER_CLASS / class_size(class)).min(MAX_DEPTH),
            blocks: [0; MAX_DEPTH],
        });
        CACHE.set(Box::into_raw(Box::new(cache)));
    }
}

impl Stack {
    #[inline]
    fn push(&mut self, block: usize) {
        self.blocks[self.len] = block;
        self.len += 1;
    }

    /// Leaves no copy of the address, which would hide a lost block from a leak checker.
    #[inline]
    fn pop(&mut self) -> usize {
        self.len -= 1;
        mem::take(&mut self.blocks[self.len])
    }

    fn shrink_to(&mut self, len: usize) {
        if self.len > len {
            heap::freeing(|heap| {
                while self.len > len {
                    // SAFETY: a cached block is free, and leaves the cache here.
                    unsafe { heap.store.give_small(self.pop()) };
                }
            });
        }
    }
}
