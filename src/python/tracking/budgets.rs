//! Which shared budgets cover the running code.
//!
//! They are listed in a `contextvars` variable, so tasks and threads that copy a context inherit
//! them. A server may resume a generator in a fresh context each time, so those that a generator
//! entered follow its frame as well. The allocator asks without the GIL.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{iter, ptr};

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::generation::Generation;
use crate::budget::{Entry, SharedBudget};
use crate::python::cpython::{CallId, ContextVariable, ThisThread};
use crate::sys::loan::Loan;

/// The variable's value.
#[pyclass(frozen, module = "torcharena._native")]
struct Budgets {
    innermost: Arc<Entry>,
    generation: Generation,
}

static VARIABLE: OnceLock<ContextVariable<Budgets>> = OnceLock::new();
/// Open entries, those of them that are users' budgets, and those that follow a generator.
static OPEN: AtomicUsize = AtomicUsize::new(0);
static ENFORCED: AtomicUsize = AtomicUsize::new(0);
static FOLLOWING: AtomicUsize = AtomicUsize::new(0);

type ByGenerator = FxHashMap<CallId, Vec<Arc<Entry>>>;
/// Behind a pointer, so that a forked child can leave behind a lock that was taken.
static BY_GENERATOR: AtomicPtr<Mutex<ByGenerator>> = AtomicPtr::new(ptr::null_mut());

/// An open entry. It stops covering anything when it is dropped.
pub(crate) struct Cover {
    entry: Arc<Entry>,
    /// What the variable held before.
    previous: Option<Arc<Entry>>,
    generator: Option<CallId>,
    is_enforced: bool,
    generation: Generation,
}

impl Cover {
    /// Covers this context from now on. Without a budget, it hides those around it.
    pub(crate) fn begin(
        py: Python<'_>,
        budget: Option<Arc<SharedBudget>>,
        generator: Option<CallId>,
    ) -> PyResult<Self> {
        if VARIABLE.get().is_none() {
            drop(VARIABLE.set(ContextVariable::new(py, c"torcharena.budgets")?));
            forget_generators();
        }
        let is_enforced = budget.as_ref().is_some_and(|budget| budget.description.is_some());
        let previous = in_this_context(py);
        // SAFETY: it is not kept.
        let lent = || unsafe { Loan::current() }?.payer().shared;
        let entry = Entry::open(budget, previous.as_ref().or_else(lent));
        set(py, Some(&entry))?;
        if let Some(call) = generator {
            by_generator().entry(call).or_default().push(entry.clone());
        }
        let cover =
            Self { entry, previous, generator, is_enforced, generation: Generation::current() };
        cover.counters().for_each(|count| _ = count.fetch_add(1, Release));
        Ok(cover)
    }

    pub(crate) fn id(&self) -> usize {
        self.entry.id()
    }

    /// The id of the innermost cover of this context that is `wanted`.
    pub(crate) fn innermost(py: Python<'_>, wanted: impl Fn(&usize) -> bool) -> Option<usize> {
        in_this_context(py)?.open_entries().map(|it| it.id()).find(wanted)
    }

    pub(crate) fn is_in_this_context(&self, py: Python<'_>) -> bool {
        in_this_context(py).is_some_and(|it| it.open_entries().any(|it| it.id() == self.id()))
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(crate) fn follows_generator(&self) -> bool {
        self.generator.is_some()
    }

    pub(crate) fn end(mut self, py: Python<'_>) -> PyResult<()> {
        let is_innermost = in_this_context(py).is_some_and(|it| it.id() == self.id());
        let previous = self.previous.take();
        drop(self);
        if is_innermost {
            set(py, previous.as_ref().and_then(Entry::innermost_open))
        } else {
            Ok(())
        }
    }

    fn counters(&self) -> impl Iterator<Item = &'static AtomicUsize> {
        let others = [self.is_enforced.then_some(&ENFORCED), self.generator.map(|_| &FOLLOWING)];
        iter::once(&OPEN).chain(others.into_iter().flatten())
    }
}

impl Drop for Cover {
    fn drop(&mut self) {
        self.entry.close();
        self.counters().for_each(|count| _ = count.fetch_sub(1, Relaxed));
        let Some(call) = self.generator else { return };
        let mut by_generator = by_generator();
        let entries = by_generator.entry(call).or_default();
        entries.retain(|entry| !Arc::ptr_eq(entry, &self.entry));
        if entries.is_empty() {
            by_generator.remove(&call);
        }
    }
}

#[inline(always)]
pub(crate) fn any_is_open() -> bool {
    OPEN.load(Relaxed) != 0
}

#[inline(always)]
pub(super) fn any_is_enforced() -> bool {
    ENFORCED.load(Relaxed) != 0
}

/// The innermost entry that covers this thread, if any is open. `joined` is a place to keep one.
///
/// # Safety
/// The result must not be used once this thread has run Python code.
pub(super) unsafe fn current<'a>(
    thread: ThisThread<'_>,
    joined: &'a mut Option<Arc<Entry>>,
) -> Option<&'a Arc<Entry>> {
    // SAFETY: passed on from the caller.
    let inherited = unsafe { in_context(thread) }.and_then(Entry::innermost_open);
    if FOLLOWING.load(Acquire) == 0 {
        return inherited;
    }
    let by_generator = by_generator();
    let entries = thread.frames().filter_map(|frame| by_generator.get(&frame.call())).flatten();
    let is_inherited = |entry: &&Arc<Entry>| {
        inherited.is_some_and(|it| it.open_entries().any(|it| it.id() == entry.id()))
    };
    let missing = entries.filter(|it| !is_inherited(it)).filter_map(|it| it.budgets().next());
    *joined = Entry::joining(missing, inherited);
    joined.as_ref()
}

/// The watchers of the arenas whose context this is.
pub(crate) fn watchers(py: Python<'_>) -> Vec<Arc<SharedBudget>> {
    let entry = in_this_context(py);
    entry.iter().flat_map(Entry::budgets).filter(|it| it.description.is_none()).cloned().collect()
}

pub(super) fn forget_generators() {
    BY_GENERATOR.store(Box::into_raw(Box::default()), Release);
}

fn by_generator() -> MutexGuard<'static, ByGenerator> {
    // SAFETY: the first cover sets it before anything asks, and it is never freed.
    unsafe { &*BY_GENERATOR.load(Acquire) }.lock().unwrap_or_else(PoisonError::into_inner)
}

/// # Safety
/// As for [`current`].
unsafe fn in_context<'a>(thread: ThisThread<'_>) -> Option<&'a Arc<Entry>> {
    // SAFETY: passed on from the caller.
    let budgets = unsafe { VARIABLE.get()?.get(thread) }?;
    (!budgets.generation.is_inherited()).then_some(&budgets.innermost)
}

fn in_this_context(py: Python<'_>) -> Option<Arc<Entry>> {
    // SAFETY: it is copied at once.
    unsafe { in_context(ThisThread::attached(py)) }.cloned()
}

fn set(py: Python<'_>, innermost: Option<&Arc<Entry>>) -> PyResult<()> {
    let wrap = |it: &Arc<Entry>| {
        Py::new(py, Budgets { innermost: it.clone(), generation: Generation::current() })
    };
    let value = innermost.map(wrap).transpose()?;
    VARIABLE.get().map_or(Ok(()), |variable| variable.set(py, value))
}
