//! Which arena is current, for this thread and this asyncio task.
//!
//! The allocator asks without the GIL. So a thread alone touches its own lists, looking up changes
//! no reference count, and another thread that closes an arena only marks it closed.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::arena::{Arena, Attachment};
use super::loans;
use super::options::Purpose;
use super::stack::Stack;
use crate::cpython::ThisThread;

/// A thread's arenas, for each `contextvars` context.
#[derive(Default)]
struct ThreadArenas {
    context: usize,
    stack: Stack,
    other_contexts: FxHashMap<usize, Stack>,
    /// How many more arenas may be entered before those that were closed elsewhere are looked for.
    until_pruning: usize,
}

thread_local! {
    static ARENAS: Cell<*mut ThreadArenas> = const { Cell::new(ptr::null_mut()) };
}

/// Arenas open on any thread. At zero, code outside arenas skips even the thread-local lookup.
/// It changes only under the GIL.
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// The arena of `torcharena run`. Once set, it is never freed.
static WHOLE_PROGRAM: AtomicPtr<Rc<Arena>> = AtomicPtr::new(ptr::null_mut());
/// At exit the states of daemon threads are freed while those threads may still be computing.
static EXITING: AtomicBool = AtomicBool::new(false);

impl ThreadArenas {
    #[inline(always)]
    fn is_empty(&self) -> bool {
        self.stack.is_empty() && self.other_contexts.is_empty()
    }

    #[inline(always)]
    fn innermost(&mut self, thread: ThisThread) -> Option<&Rc<Arena>> {
        self.stack_for(thread.context_id()).innermost(thread)
    }

    #[inline]
    fn stack_for(&mut self, context: usize) -> &mut Stack {
        if self.context != context {
            self.switch_to(context);
        }
        &mut self.stack
    }

    #[inline]
    fn push(&mut self, context: usize, arena: Rc<Arena>) {
        if self.until_pruning == 0 {
            let others: usize = self.other_contexts.values_mut().map(Stack::prune).sum();
            self.other_contexts.retain(|_, stack| !stack.is_empty());
            self.until_pruning = others + self.stack.prune() + 64;
        }
        self.until_pruning -= 1;
        self.stack_for(context).push(arena);
    }

    #[cold]
    fn switch_to(&mut self, context: usize) {
        let left = mem::replace(&mut self.context, context);
        if !self.stack.is_empty() {
            self.other_contexts.insert(left, mem::take(&mut self.stack));
        }
        if let Some(stack) = self.other_contexts.remove(&context) {
            self.stack = stack;
        }
    }
}

/// Runs `work` on this thread's arenas, if it is registered. `work` must not call this again.
#[inline]
fn with_arenas<R>(work: impl FnOnce(&mut ThreadArenas) -> R) -> Option<R> {
    // SAFETY: they are this thread's, and are not borrowed elsewhere.
    unsafe { ARENAS.get().as_mut() }.map(work)
}

#[inline(always)]
pub fn any_is_open() -> bool {
    OPEN.load(Relaxed) != 0
}

pub fn is_exiting() -> bool {
    EXITING.load(Relaxed)
}

#[inline]
pub fn arena(py: Python<'_>) -> Option<Rc<Arena>> {
    match own_arena(Some(py)) {
        Some(own) => unless_unscoped(own).cloned(),
        None if OPEN.load(Relaxed) == 0 => None,
        None => loans::arena(py).unwrap_or_else(|| whole_program().cloned()),
    }
}

#[inline(always)]
fn unless_unscoped(arena: &Rc<Arena>) -> Option<&Rc<Arena>> {
    (arena.options.purpose != Purpose::Unscoped).then_some(arena)
}

/// This thread's open arenas whose `with` is in a generator or a coroutine, in any context.
pub fn resumable(_py: Python<'_>) -> Vec<Rc<Arena>> {
    let is_resumable =
        |it: &&Rc<Arena>| it.is_open() && matches!(it.attachment, Attachment::Resumable(_));
    let list = |it: &mut ThreadArenas| {
        let stacks = it.other_contexts.values().chain([&it.stack]);
        stacks.flat_map(Stack::arenas).filter(is_resumable).cloned().collect()
    };
    with_arenas(list).unwrap_or_default()
}

#[inline]
pub fn whole_program<'a>() -> Option<&'a Rc<Arena>> {
    // SAFETY: it is never freed.
    unsafe { WHOLE_PROGRAM.load(Acquire).as_ref() }.filter(|arena| arena.is_open())
}

/// The result is valid until this thread next opens or closes an arena, or changes context.
#[inline(always)]
pub fn own_arena<'a>(py: Option<Python<'_>>) -> Option<&'a Rc<Arena>> {
    if OPEN.load(Relaxed) == 0 {
        return None;
    }
    // SAFETY: as in `with_arenas`.
    match unsafe { ARENAS.get().as_mut() } {
        Some(arenas) if !arenas.is_empty() && !EXITING.load(Relaxed) => match py {
            Some(py) => arenas.innermost(ThisThread::attached(py)),
            None => ThisThread::with(
                #[inline(always)]
                |thread| { arenas }.innermost(thread),
            )
            .flatten(),
        },
        _ => None,
    }
}

/// Identifies this thread, or is 0 before it is registered.
#[inline]
pub fn thread_id() -> usize {
    ARENAS.get() as usize
}

pub fn register_thread(_py: Python<'_>) {
    ARENAS.set(Box::into_raw(Box::default()));
}

pub fn unregister_thread(_py: Python<'_>) {
    let arenas = ARENAS.replace(ptr::null_mut());
    if !arenas.is_null() {
        // SAFETY: `register_thread` boxed it, and the only pointer to it is gone.
        drop(unsafe { Box::from_raw(arenas) });
    }
}

#[inline]
pub fn make_current(py: Python<'_>, arena: &Rc<Arena>) {
    OPEN.store(OPEN.load(Relaxed) + 1, Relaxed);
    if arena.options.purpose == Purpose::WholeProgram {
        WHOLE_PROGRAM.store(Box::into_raw(Box::new(arena.clone())), Release);
    } else {
        with_arenas(|it| it.push(ThisThread::attached(py).context_id(), arena.clone()));
    }
}

/// Any thread may call it. The one that entered the arena forgets it sooner or later.
pub fn close(_py: Python<'_>, arena: &Arena, context: usize) {
    arena.mark_closed();
    OPEN.store(OPEN.load(Relaxed) - 1, Relaxed);
    with_arenas(|arenas| arenas.stack_for(context).pop(arena));
}

pub fn stop_for_exit() {
    EXITING.store(true, Relaxed);
}

/// The forking thread may not hold the GIL, so its old arenas are left as they are.
pub fn forget_after_fork() {
    ARENAS.set(ptr::null_mut());
}
