//! Which arena is current, for this thread and this asyncio task.
//!
//! The allocator asks without the GIL. So a lane is touched by its own thread alone, looking up
//! changes no reference count, and another thread that closes an arena only marks it closed.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::python::cpython::{Frame, Thread};
use crate::python::tracking::arena::{Anchor, Arena, GENERATION, Purpose};

/// Arenas in the order they were entered.
type Stack = Vec<Rc<Arena>>;

#[derive(Default)]
struct Lane {
    context: usize,
    stack: Stack,
    other_contexts: FxHashMap<usize, Stack>,
}

thread_local! {
    static LANE: Cell<*mut Lane> = const { Cell::new(ptr::null_mut()) };
}

/// Arenas open on any thread. At zero, code outside arenas skips even the thread-local lookup.
/// It changes only under the GIL.
static OPEN: AtomicUsize = AtomicUsize::new(0);
/// Once set, the arena is never freed.
static OBSERVER: AtomicPtr<Rc<Arena>> = AtomicPtr::new(ptr::null_mut());
/// At exit the states of daemon threads are freed while those threads may still be computing.
static EXITING: AtomicBool = AtomicBool::new(false);

impl Lane {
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

/// Runs `work` on the lane, if the thread has one. `work` must not call this again.
#[inline]
fn with_lane<R>(work: impl FnOnce(&mut Lane) -> R) -> Option<R> {
    // SAFETY: the lane is this thread's, and is not borrowed elsewhere.
    unsafe { LANE.get().as_mut() }.map(work)
}

/// Runs `work` on the current arena. It needs no GIL, and must not run Python code.
#[inline]
pub(crate) fn with_current<R>(work: impl FnOnce(Option<&Rc<Arena>>) -> R) -> R {
    work(find(Thread::current))
}

#[inline]
pub(crate) fn current(py: Python<'_>) -> Option<Rc<Arena>> {
    find(|| Some(Thread::attached(py))).cloned()
}

/// The result is valid until this thread next opens or closes an arena, or changes context.
#[inline(always)]
fn find<'a>(thread: impl FnOnce() -> Option<Thread>) -> Option<&'a Rc<Arena>> {
    if OPEN.load(Relaxed) == 0 {
        return None;
    }
    // SAFETY: as in `with_lane`.
    let lane = unsafe { LANE.get().as_mut() };
    let is_idle = |lane: &&mut Lane| lane.stack.is_empty() && lane.other_contexts.is_empty();
    let own = lane.filter(|lane| !is_idle(lane) && !EXITING.load(Relaxed)).and_then(|lane| {
        let thread = thread()?;
        innermost(lane.stack_for(thread.context_id()), thread)
    });
    // SAFETY: the observer is never freed.
    let observer = || unsafe { OBSERVER.load(Acquire).as_ref() }.filter(|it| it.is_open());
    own.or_else(observer).filter(|arena| arena.options.purpose != Purpose::Hide)
}

#[inline]
fn innermost(stack: &Stack, thread: Thread) -> Option<&Rc<Arena>> {
    let is_resumable = |arena: &Rc<Arena>| matches!(arena.anchor, Anchor::Resumable(_));
    if stack.iter().any(is_resumable) {
        innermost_by_frames(stack, thread)
    } else {
        stack.iter().rfind(|arena| arena.is_open())
    }
}

/// A resumed generator's arena is inside its consumer's, even though it was entered earlier.
fn innermost_by_frames(stack: &Stack, thread: Thread) -> Option<&Rc<Arena>> {
    let latest = |wanted: &dyn Fn(Anchor) -> bool| {
        stack.iter().rposition(|arena| wanted(arena.anchor) && arena.is_open())
    };
    let anchored = thread.frames().map(Frame::call).find_map(|call| {
        latest(&|anchor| anchor == Anchor::Running(call) || anchor == Anchor::Resumable(call))
    });
    anchored.max(latest(&|anchor| anchor == Anchor::Floating)).map(|index| &stack[index])
}

/// Identifies this thread's lane, or is 0 before it has one.
#[inline]
pub(crate) fn id() -> usize {
    LANE.get() as usize
}

pub(crate) fn create(_py: Python<'_>) {
    LANE.set(Box::into_raw(Box::default()));
}

pub(crate) fn destroy(_py: Python<'_>) {
    let lane = LANE.replace(ptr::null_mut());
    if !lane.is_null() {
        // SAFETY: `create` boxed it, and the only pointer to it is gone.
        drop(unsafe { Box::from_raw(lane) });
    }
}

pub(crate) fn push(py: Python<'_>, arena: Rc<Arena>) {
    OPEN.store(OPEN.load(Relaxed) + 1, Relaxed);
    if arena.options.purpose == Purpose::Observe {
        return OBSERVER.store(Box::into_raw(Box::new(arena)), Release);
    }
    with_lane(|lane| lane.stack_for(Thread::attached(py).context_id()).push(arena));
}

/// Also forgets the context's arenas on this thread that other threads have closed.
pub(crate) fn close(_py: Python<'_>, arena: &Arena, context: usize) {
    arena.mark_closed();
    OPEN.store(OPEN.load(Relaxed) - 1, Relaxed);
    with_lane(|lane| lane.stack_for(context).retain(|arena| arena.is_open()));
}

pub(crate) fn stop_for_exit() {
    EXITING.store(true, Relaxed);
}

/// The forking thread may not hold the GIL, so its old lane is left as it is.
pub(crate) extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    LANE.set(ptr::null_mut());
}
