//! Which arena is current, for this thread and this asyncio task.
//!
//! The allocator asks without the GIL. So a thread alone touches its own lists, looking up changes
//! no reference count, and another thread that closes an arena only marks it closed.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::arena::{Arena, Attachment};
use super::options::{Options, Purpose};
use super::stack::Stack;
use super::{budgets, generation, loans};
use crate::budget::{AccountId, Entry, Payer};
use crate::leaks::Line;
use crate::python::cpython::ThisThread;
use crate::sys::loan::Loan;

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

/// Runs `work` on who pays for what is allocated here. It needs no GIL, and must not run Python code.
#[inline]
pub(crate) fn with_payer<R>(work: impl FnOnce(Payer<'_>) -> R) -> R {
    let mut joined = None;
    // A limited arena's own work needs no watching.
    let needs_budgets = |arena: &Arena| budgets::any_is_enforced() || !arena.account().is_limited();
    let payer = match own_arena(None) {
        Some(arena) if !budgets::any_is_open() || !needs_budgets(arena) => {
            Payer { account: unless_unscoped(arena).map(|arena| arena.account()), shared: None }
        }
        None if OPEN.load(Relaxed) == 0 && !budgets::any_is_open() => Payer::default(),
        // SAFETY: `work` runs no Python code, and cannot keep the payer.
        own => unsafe { payer_from_all_sources(own, &mut joined) },
    };
    work(payer)
}

/// # Safety
/// The result must not be used once this thread has run Python code, or returned to libtorch.
#[inline(never)]
unsafe fn payer_from_all_sources<'a>(
    own: Option<&'a Rc<Arena>>,
    joined: &'a mut Option<Arc<Entry>>,
) -> Payer<'a> {
    // SAFETY: passed on from the caller.
    let lent = unsafe { Loan::current() }.map(Loan::payer);
    let account = match (own, lent) {
        (None, Some(lent)) => lent.account,
        _ => own.or_else(whole_program).and_then(unless_unscoped).map(|arena| arena.account()),
    };
    let shared = match budgets::any_is_open() && !EXITING.load(Relaxed) {
        // SAFETY: as above.
        true => ThisThread::with(|thread| unsafe { budgets::current(thread, joined) }).flatten(),
        false => None,
    };
    let shared = shared.or_else(|| lent?.shared).filter(|entry| entry.budgets().next().is_some());
    Payer { account, shared }
}

#[inline]
pub(crate) fn arena(py: Python<'_>) -> Option<Rc<Arena>> {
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
pub(crate) fn resumable(_py: Python<'_>) -> Vec<Rc<Arena>> {
    let is_resumable =
        |it: &&Rc<Arena>| it.is_open() && matches!(it.attachment, Attachment::Resumable(_));
    let list = |it: &mut ThreadArenas| {
        let stacks = it.other_contexts.values().chain([&it.stack]);
        stacks.flat_map(Stack::arenas).filter(is_resumable).cloned().collect()
    };
    with_arenas(list).unwrap_or_default()
}

/// Names the current arena, or the one around it, that has this account. It needs no GIL.
pub(super) fn describe(account: AccountId) -> Option<String> {
    let describe = |arena: &Rc<Arena>| (arena.account().id() == account).then(|| arena.describe());
    let own = with_arenas(|arenas| arenas.stack.arenas().find_map(describe)).flatten();
    own.or_else(|| describe(whole_program()?))
}

#[inline]
fn whole_program<'a>() -> Option<&'a Rc<Arena>> {
    // SAFETY: it is never freed.
    unsafe { WHOLE_PROGRAM.load(Acquire).as_ref() }.filter(|arena| arena.is_open())
}

/// The result is valid until this thread next opens or closes an arena, or changes context.
#[inline(always)]
fn own_arena<'a>(py: Option<Python<'_>>) -> Option<&'a Rc<Arena>> {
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
    let opened = Rc::new(Arena::new(py, options, arena(py), line, attachment));
    OPEN.store(OPEN.load(Relaxed) + 1, Relaxed);
    if opened.options.purpose == Purpose::WholeProgram {
        WHOLE_PROGRAM.store(Box::into_raw(Box::new(opened.clone())), Release);
    } else {
        with_arenas(|it| it.push(ThisThread::attached(py).context_id(), opened.clone()));
    }
    opened
}

/// Any thread may call it. The one that entered the arena forgets it sooner or later.
pub(crate) fn close(_py: Python<'_>, arena: &Arena, context: usize) {
    arena.mark_closed();
    OPEN.store(OPEN.load(Relaxed) - 1, Relaxed);
    with_arenas(|arenas| arenas.stack_for(context).pop(arena));
}

pub(crate) fn stop_for_exit() {
    EXITING.store(true, Relaxed);
}

/// The forking thread may not hold the GIL, so its old arenas are left as they are.
pub(crate) extern "C" fn after_fork_in_child() {
    generation::advance();
    budgets::forget_generators();
    ARENAS.set(ptr::null_mut());
}
