//! The limits that the running code has inherited or entered.
//!
//! They are listed in a `contextvars` variable, so whatever copies a context inherits them, and the
//! package sets it for threads and executor jobs. A server may resume a generator in a fresh
//! context each time, so those that a generator entered follow its frame as well. The allocator
//! asks without the GIL.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_core::budget::{Cover, Entry, LimitedArena, Link, SharedBudget};
use torcharena_core::os::generation::Generation;
use torcharena_torch::loan::Loan;

use crate::cpython::{CallId, ContextVariable, ThisThread};

/// The variable's value.
#[pyclass(frozen, module = "torcharena._native")]
#[derive(Clone)]
pub struct Inheritance {
    cover: Cover,
    /// A context in which an async generator has the innermost arena, and the arenas around that.
    /// Its tasks are covered by it, and its consumer is not.
    consumer: Option<(usize, Option<Arc<LimitedArena>>)>,
    /// What the innermost `unscoped()` hides.
    hidden: Option<Arc<Cover>>,
    /// The id of the covering that made it.
    maker: Option<usize>,
    generation: Generation,
}

/// A generator's call, in which a block is suspended at each `yield`.
#[derive(Clone, Copy)]
pub struct Generator {
    pub call: CallId,
    pub is_async: bool,
}

#[derive(Clone)]
enum Block {
    Arena(Arc<LimitedArena>),
    Budget(Arc<Entry>),
    Unscoped(Arc<Cover>),
}

/// An open block's part in the cover. It stops covering anything when it is dropped.
pub struct Covering {
    block: Block,
    /// What the variable held before.
    previous: Option<Inheritance>,
    generator: Option<CallId>,
    generation: Generation,
}

static VARIABLE: OnceLock<ContextVariable<Inheritance>> = OnceLock::new();
/// Open coverings, those of them that are budgets, and those that follow a generator.
static OPEN: AtomicUsize = AtomicUsize::new(0);
static BUDGETS: AtomicUsize = AtomicUsize::new(0);
static FOLLOWING: AtomicUsize = AtomicUsize::new(0);

type ByGenerator = FxHashMap<CallId, Vec<Block>>;
/// Behind a pointer, so that a forked child can leave behind a lock that was taken.
static BY_GENERATOR: AtomicPtr<Mutex<ByGenerator>> = AtomicPtr::new(ptr::null_mut());

/// Call it before the first covering begins.
pub fn variable(py: Python<'_>) -> PyResult<&'static Py<PyAny>> {
    let made = ContextVariable::new(py, c"torcharena.limits")?;
    let variable = VARIABLE.get_or_init(|| {
        forget_generators();
        made
    });
    Ok(variable.object())
}

impl Inheritance {
    pub fn of(cover: Cover) -> Self {
        Self { cover, consumer: None, hidden: None, maker: None, generation: Generation::current() }
    }

    /// The context's own value, or else what autograd has lent to this thread.
    fn here(py: Python<'_>) -> Self {
        // SAFETY: it is copied at once.
        let lent = || unsafe { Loan::current() }.map(|loan| loan.cover.clone());
        in_this_context(py).unwrap_or_else(|| Self::of(lent().unwrap_or_default()))
    }
}

impl Covering {
    pub fn of_budget(
        py: Python<'_>,
        budget: Arc<SharedBudget>,
        generator: Option<Generator>,
    ) -> PyResult<Self> {
        let mut value = Inheritance::here(py);
        let entry = Entry::open(budget, value.cover.budgets.as_ref());
        value.cover.budgets = Some(entry.clone());
        Self::begin(py, Block::Budget(entry), Some(value), generator)
    }

    pub fn of_arena(
        py: Python<'_>,
        arena: Arc<LimitedArena>,
        generator: Option<Generator>,
    ) -> PyResult<Self> {
        // A plain generator awaits no task, so all that would inherit from it is its consumer's.
        let value = generator.is_none_or(|it| it.is_async).then(|| {
            let (mut value, context) =
                (Inheritance::here(py), ThisThread::attached(py).context_id());
            let around = value.cover.arenas.replace(arena.clone());
            let earlier = value.consumer.take().filter(|consumer| consumer.0 == context);
            value.consumer = generator.map(|_| earlier.unwrap_or((context, around)));
            value
        });
        Self::begin(py, Block::Arena(arena), value, generator)
    }

    pub fn of_unscoped(py: Python<'_>) -> PyResult<Self> {
        let hidden = Arc::new(Inheritance::here(py).cover);
        let value =
            Inheritance { hidden: Some(hidden.clone()), ..Inheritance::of(Cover::default()) };
        Self::begin(py, Block::Unscoped(hidden), Some(value), None)
    }

    fn begin(
        py: Python<'_>,
        block: Block,
        value: Option<Inheritance>,
        generator: Option<Generator>,
    ) -> PyResult<Self> {
        let (previous, generator) = (in_this_context(py), generator.map(|it| it.call));
        let maker = Some(block.id());
        let value = value.map(|value| Py::new(py, Inheritance { maker, ..value })).transpose()?;
        if let Some(call) = generator {
            by_generator().entry(call).or_default().push(block.clone());
        }
        let covering = Self { block, previous, generator, generation: Generation::current() };
        covering.counters().for_each(|count| _ = count.fetch_add(1, Release));
        value.map_or(Ok(()), |value| set(py, Some(value)))?;
        Ok(covering)
    }

    /// Tells it from the others that are open.
    pub fn id(&self) -> usize {
        self.block.id()
    }

    /// The id of the innermost budget's covering in this context that is `wanted`.
    pub fn innermost_budget(py: Python<'_>, wanted: impl Fn(&usize) -> bool) -> Option<usize> {
        in_this_context(py)?.cover.budgets?.open_links().map(|it| it.id()).find(wanted)
    }

    /// Whether the code that is ending its block has not been under it.
    pub fn has_missed_its_block(&self, py: Python<'_>) -> bool {
        let is_here = |value: Inheritance| {
            self.block.is_in(&value.cover) || value.hidden.is_some_and(|it| self.block.is_in(&it))
        };
        self.generator.is_none()
            && !self.generation.is_inherited()
            && !in_this_context(py).is_some_and(is_here)
    }

    /// Takes it out of this context. What has inherited it stays covered until it is dropped.
    pub fn leave_context(&mut self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: no Python code runs before its last use.
        let Some(now) = (unsafe { in_context(ThisThread::attached(py)) }) else { return Ok(()) };
        let mut previous = self.previous.take();
        if now.maker != Some(self.id()) {
            // Blocks are ending out of turn. A closed link is skipped wherever it is, but what
            // `unscoped()` hides has to be put back around those that are still open.
            let Block::Unscoped(hidden) = &self.block else { return Ok(()) };
            if !now.hidden.as_ref().is_some_and(|it| Arc::ptr_eq(it, hidden)) {
                return Ok(());
            }
            let Inheritance { cover, maker, .. } =
                previous.get_or_insert(Inheritance::of(Cover::default()));
            *maker = None;
            for entry in now.cover.budgets.iter().flat_map(Link::open_links) {
                cover.budgets = Some(entry.copy_inside(cover.budgets.take()));
            }
        }
        set(py, previous.map(|previous| Py::new(py, previous)).transpose()?)
    }

    fn counters(&self) -> impl Iterator<Item = &'static AtomicUsize> {
        let is_budget = matches!(self.block, Block::Budget(_));
        [Some(&OPEN), is_budget.then_some(&BUDGETS), self.generator.map(|_| &FOLLOWING)]
            .into_iter()
            .flatten()
    }
}

impl Drop for Covering {
    fn drop(&mut self) {
        match &self.block {
            Block::Arena(arena) => arena.close(),
            Block::Budget(entry) => entry.close(),
            Block::Unscoped(_) => {}
        }
        self.counters().for_each(|count| _ = count.fetch_sub(1, Relaxed));
        let Some(call) = self.generator else { return };
        let mut by_generator = by_generator();
        let blocks = by_generator.entry(call).or_default();
        blocks.iter().rposition(|block| block.id() == self.id()).map(|index| blocks.remove(index));
        if blocks.is_empty() {
            by_generator.remove(&call);
        }
    }
}

impl Block {
    fn id(&self) -> usize {
        match self {
            Self::Arena(arena) => arena.id(),
            Self::Budget(entry) => entry.id(),
            Self::Unscoped(hidden) => Arc::as_ptr(hidden) as usize,
        }
    }

    fn is_in(&self, cover: &Cover) -> bool {
        let arenas = cover.arenas.iter().flat_map(Link::open_links).map(|it| it.id());
        let budgets = cover.budgets.iter().flat_map(Link::open_links).map(|it| it.id());
        budgets.chain(arenas).any(|id| id == self.id())
    }
}

#[inline(always)]
pub fn any_is_open() -> bool {
    OPEN.load(Relaxed) != 0
}

#[inline(always)]
pub fn any_budget_is_open() -> bool {
    BUDGETS.load(Relaxed) != 0
}

/// The cover of the code that this thread is running, which is `lent` unless it has one of its own.
/// `joined` is a place to keep one.
///
/// # Safety
/// The result must not be used once this thread has run Python code.
pub unsafe fn current<'a>(
    thread: ThisThread<'_>,
    lent: Option<&'a Cover>,
    joined: &'a mut Option<Cover>,
) -> Option<&'a Cover> {
    // SAFETY: passed on from the caller.
    let value = unsafe { in_context(thread) };
    let inherited = value.map(|value| &value.cover).or(lent);
    if FOLLOWING.load(Acquire) == 0 {
        return inherited;
    }
    let mut cover = inherited.cloned().unwrap_or_default();
    if let Some((context, arenas)) = value.and_then(|value| value.consumer.as_ref())
        && *context == thread.context_id()
    {
        cover.arenas = arenas.clone();
    }
    let (by_generator, hidden) = (by_generator(), value.and_then(|value| value.hidden.as_ref()));
    let running = thread.frames().filter_map(|frame| by_generator.get(&frame.call()));
    let mut innermost_arena = None;
    for block in running.flat_map(|blocks| blocks.iter().rev()) {
        match block {
            _ if hidden.is_some_and(|hidden| block.is_in(hidden)) => {}
            Block::Arena(arena) if hidden.is_none() => _ = innermost_arena.get_or_insert(arena),
            Block::Budget(entry) if !block.is_in(&cover) => {
                cover.budgets = Some(entry.copy_inside(cover.budgets.take()));
            }
            _ => {}
        }
    }
    cover.arenas = innermost_arena.cloned().or(cover.arenas);
    Some(joined.insert(cover))
}

pub fn forget_generators() {
    BY_GENERATOR.store(Box::into_raw(Box::default()), Release);
}

fn by_generator() -> MutexGuard<'static, ByGenerator> {
    // SAFETY: `install` sets it before anything asks, and it is never freed.
    unsafe { &*BY_GENERATOR.load(Acquire) }.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// As for [`current`].
unsafe fn in_context<'a>(thread: ThisThread<'_>) -> Option<&'a Inheritance> {
    // SAFETY: passed on from the caller.
    unsafe { VARIABLE.get()?.get(thread) }.filter(|value| !value.generation.is_inherited())
}

fn in_this_context(py: Python<'_>) -> Option<Inheritance> {
    // SAFETY: it is copied at once.
    unsafe { in_context(ThisThread::attached(py)) }.cloned()
}

fn set(py: Python<'_>, value: Option<Py<Inheritance>>) -> PyResult<()> {
    VARIABLE.get().map_or(Ok(()), |variable| variable.set(py, value))
}
