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
use super::generation;
use super::options::{Options, Purpose};
use crate::budget::Budget;
use crate::leaks::Line;
use crate::python::cpython::{Frame, ThisThread};

/// Arenas in the order they were entered.
type Stack = Vec<Rc<Arena>>;

/// A thread's arenas, for each `contextvars` context.
#[derive(Default)]
struct ThreadArenas {
    context: usize,
    stack: Stack,
    other_contexts: FxHashMap<usize, Stack>,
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
    #[inline]
    fn stack_for(&mut self, context: usize) -> &mut Stack {
        if self.context != context {
            self.switch_to(context);
        }
        &mut self.stack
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

/// Runs `work` on the current arena's budget. It needs no GIL, and must not run Python code.
#[inline]
pub(crate) fn with_budget<R>(work: impl FnOnce(Option<&Budget>) -> R) -> R {
    work(find(None).map(|arena| &arena.ledger.budget))
}

#[inline]
pub(super) fn arena(py: Python<'_>) -> Option<Rc<Arena>> {
    find(Some(py)).cloned()
}

/// The result is valid until this thread next opens or closes an arena, or changes context.
#[inline(always)]
fn find<'a>(py: Option<Python<'_>>) -> Option<&'a Rc<Arena>> {
    if OPEN.load(Relaxed) == 0 {
        return None;
    }
    // SAFETY: as in `with_arenas`.
    let arenas = unsafe { ARENAS.get().as_mut() };
    let is_idle = |it: &&mut ThreadArenas| it.stack.is_empty() && it.other_contexts.is_empty();
    let own = arenas.filter(|it| !is_idle(it) && !EXITING.load(Relaxed)).and_then(|arenas| {
        let look =
            |thread: ThisThread| innermost({ arenas }.stack_for(thread.context_id()), thread);
        match py {
            Some(py) => look(ThisThread::attached(py)),
            None => ThisThread::with(look)?,
        }
    });
    // SAFETY: it is never freed.
    let whole_program =
        || unsafe { WHOLE_PROGRAM.load(Acquire).as_ref() }.filter(|it| it.is_open());
    own.or_else(whole_program).filter(|arena| arena.options.purpose != Purpose::Unscoped)
}

#[inline]
fn innermost<'a>(stack: &'a Stack, thread: ThisThread) -> Option<&'a Rc<Arena>> {
    let is_resumable = |arena: &Rc<Arena>| matches!(arena.attachment, Attachment::Resumable(_));
    if stack.iter().any(is_resumable) {
        innermost_by_frames(stack, thread)
    } else {
        stack.iter().rfind(|arena| arena.is_open())
    }
}

/// A resumed generator's arena is inside its consumer's, even though it was entered earlier.
fn innermost_by_frames<'a>(stack: &'a Stack, thread: ThisThread) -> Option<&'a Rc<Arena>> {
    let latest = |wanted: &dyn Fn(Attachment) -> bool| {
        stack.iter().rposition(|arena| wanted(arena.attachment) && arena.is_open())
    };
    let attached = thread.frames().map(Frame::call).find_map(|call| {
        latest(&|attachment| {
            attachment == Attachment::Running(call) || attachment == Attachment::Resumable(call)
        })
    });
    attached
        .max(latest(&|attachment| attachment == Attachment::Floating))
        .map(|index| &stack[index])
}

/// Identifies this thread, or is 0 before it is registered.
#[inline]
pub(crate) fn thread_id() -> usize {
    ARENAS.get() as usize
}

pub(crate) fn register_thread(_py: Python<'_>) {
    ARENAS.set(Box::into_raw(Box::default()));
}

pub(crate) fn unregister_thread(_py: Python<'_>) {
    let arenas = ARENAS.replace(ptr::null_mut());
    if !arenas.is_null() {
        // SAFETY: `register_thread` boxed it, and the only pointer to it is gone.
        drop(unsafe { Box::from_raw(arenas) });
    }
}

/// Opens an arena inside the current one, and makes it current.
#[inline]
pub(crate) fn open(
    py: Python<'_>,
    options: Options,
    line: &Line,
    attachment: Attachment,
) -> Rc<Arena> {
    let opened = Rc::new(Arena::new(py, options, arena(py), line, attachment, thread_id()));
    OPEN.store(OPEN.load(Relaxed) + 1, Relaxed);
    if opened.options.purpose == Purpose::WholeProgram {
        WHOLE_PROGRAM.store(Box::into_raw(Box::new(opened.clone())), Release);
    } else {
        with_arenas(|it| it.stack_for(ThisThread::attached(py).context_id()).push(opened.clone()));
    }
    opened
}

/// Also forgets the context's arenas on this thread that other threads have closed.
pub(crate) fn close(_py: Python<'_>, arena: &Arena, context: usize) {
    arena.mark_closed();
    OPEN.store(OPEN.load(Relaxed) - 1, Relaxed);
    with_arenas(|arenas| arenas.stack_for(context).retain(|arena| arena.is_open()));
}

pub(crate) fn stop_for_exit() {
    EXITING.store(true, Relaxed);
}

/// The forking thread may not hold the GIL, so its old arenas are left as they are.
pub(crate) extern "C" fn after_fork_in_child() {
    generation::advance();
    ARENAS.set(ptr::null_mut());
}
