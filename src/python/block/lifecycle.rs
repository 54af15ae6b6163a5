//! The life of an `arena` object: configured, entered once, and ended.

use std::mem;
use std::rc::Rc;

use pyo3::prelude::*;

use super::bypass::Watcher;
use super::out_of_memory::is_out_of_memory;
use super::statement::Statement;
use super::{exit, members, unenforced};
use crate::python::cpython::{self, AnyThreadWithGil, Gil, ThisThread};
use crate::python::host::{ArenaError, callbacks, host};
use crate::python::owned::threads;
use crate::python::tracking::budgets::{self, Cover};
use crate::python::tracking::{
    Arena, Attachment, Options, Purpose, Spill, current, hooks, profile_hooks, refusal,
};

pub(crate) struct Block(Gil<Stage>);

enum Stage {
    Ready(Options),
    Open(Entered),
    /// `None` where arenas do nothing: under `TORCHARENA=off`, and inside `torch.compile`.
    Done(Option<Rc<Arena>>),
}

// SAFETY: arenas and lines are copied and dropped only under the GIL, and frames are only named.
unsafe impl AnyThreadWithGil for Stage {}

struct Entered {
    arena: Rc<Arena>,
    statement: Statement,
    /// Held so that its address goes on naming this task.
    context: Py<PyAny>,
    watcher: Option<Box<Watcher>>,
    /// Hides the shared budgets around `unscoped()`.
    screen: Option<Box<Cover>>,
}

impl Block {
    pub(crate) fn new() -> Self {
        Self(Gil::new(Stage::Ready(Options::default())))
    }

    /// Fails once the block has been entered.
    pub(crate) fn with_options<R>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Options) -> R,
    ) -> PyResult<R> {
        match &mut *self.0.write(py) {
            Stage::Ready(options) => Ok(work(options)),
            _ => Err(ArenaError::new_err(
                "an arena is entered only once. Make a new one for each block.",
            )),
        }
    }

    #[inline]
    pub(crate) fn enter(&self, py: Python<'_>) -> PyResult<()> {
        let options = self.with_options(py, |options| options.clone())?;
        let stage = match host(py).enabled && !is_inside_compile(py)? {
            true => Stage::Open(Entered::new(py, options, Statement::entering(py))?),
            false => Stage::Done(None),
        };
        *self.0.write(py) = stage;
        Ok(())
    }

    /// Releases what the options say, and lets the rest escape. For a `leak_check`, `check` runs
    /// between the two. Returns the arena if its block ended without an error.
    #[inline]
    pub(crate) fn end<'py>(
        &self,
        py: Python<'py>,
        error: Option<&Bound<'py, PyAny>>,
        check: impl FnOnce() -> PyResult<()>,
    ) -> PyResult<Option<Rc<Arena>>> {
        let Some(Entered { arena, statement, watcher, screen, .. }) = self.leave(py)? else {
            return Ok(None);
        };
        screen.map_or(Ok(()), |screen| screen.end(py))?;
        if arena.options.purpose == Purpose::Unscoped || arena.is_inherited() {
            return Ok(None);
        }
        if arena.options.has_profile() {
            profile_hooks::bring_up_to_date(py, &arena);
        }
        let mut failures = exit::release_members(py, &arena, &statement, error);
        let checked = match (arena.options.purpose, error) {
            (Purpose::LeakCheck, None) if arena.may_have_survivors() => check(),
            _ => Ok(()),
        };
        if let (Some(spilling), None) = (&arena.spilling, error) {
            spilling.note_success();
        }
        finish(py, &arena);
        let bypass = watcher.map_or(Ok(()), |watcher| watcher.finish(py, &arena));
        failures.add(threads::run_deferred(py));
        failures.into_result(py, error)?;
        checked?;
        if error.is_some() {
            return Ok(None);
        }
        if !arena.options.limit.by_device.is_empty() {
            bypass?;
            unenforced::warn_at_end(py, &arena)?;
        }
        Ok(Some(arena))
    }

    /// Gives an out-of-memory error the note that it would get by leaving the block.
    pub(crate) fn explain(&self, error: &Bound<'_, PyAny>) {
        if let Some(arena) = self.arena(error.py()).filter(|_| is_out_of_memory(error)) {
            drop(refusal::add_note(&arena, error));
        }
    }

    /// During the block and after it.
    pub(crate) fn arena(&self, py: Python<'_>) -> Option<Rc<Arena>> {
        match &*self.0.read(py) {
            Stage::Ready(_) => None,
            Stage::Open(entered) => Some(entered.arena.clone()),
            Stage::Done(arena) => arena.clone(),
        }
    }

    /// For a `method` that works only during the block. `None` for an arena that does nothing, or
    /// that a fork inherited.
    pub(crate) fn open_arena(&self, py: Python<'_>, method: &str) -> PyResult<Option<Rc<Arena>>> {
        match &*self.0.read(py) {
            Stage::Open(Entered { arena, .. }) => Ok((arena.is_open()
                && arena.options.purpose != Purpose::Unscoped)
                .then(|| arena.clone())),
            Stage::Done(None) => Ok(None),
            _ => Err(ArenaError::new_err(format!(
                "{method}() must be called inside the arena's block"
            ))),
        }
    }

    #[inline]
    fn leave(&self, py: Python<'_>) -> PyResult<Option<Entered>> {
        let mut stage = self.0.write(py);
        let done = match &*stage {
            Stage::Ready(_) => return Err(ArenaError::new_err("this arena has not been entered")),
            Stage::Open(entered) => Stage::Done(Some(entered.arena.clone())),
            Stage::Done(_) => return Ok(None),
        };
        let Stage::Open(entered) = mem::replace(&mut *stage, done) else { return Ok(None) };
        entered.stop_being_current(py);
        Ok(Some(entered))
    }
}

impl Drop for Block {
    /// Nobody can close the arena now, so it ends here and releases nothing.
    fn drop(&mut self) {
        if let Stage::Open(entered) = self.0.get_mut() {
            // SAFETY: a `Block` is part of a Python object, and those are deallocated under the GIL.
            let py = unsafe { Python::assume_attached() };
            entered.stop_being_current(py);
            finish(py, &entered.arena);
        }
    }
}

impl Entered {
    #[inline]
    fn new(py: Python<'_>, options: Options, statement: Statement) -> PyResult<Self> {
        if options.purpose != Purpose::Unscoped {
            hooks::install(py)?;
        }
        if options.spill.is_some() {
            Spill::install(py)?;
        }
        if options.needs_attribution() {
            profile_hooks::install(py)?;
        }
        threads::register(py)?;
        let context = ThisThread::context(py)?.unbind();
        unenforced::warn_if_uncountable(py, &options.limit, &statement.line)?;
        let watcher = Watcher::start(py, &options, &statement)?.map(Box::new);
        // A suspended generator would go on hiding the budgets from its consumer.
        let hides = options.purpose == Purpose::Unscoped && statement.generator.is_none();
        let screen = (hides && budgets::any_is_open()).then(|| Cover::begin(py, None, None));
        let screen = screen.transpose()?.map(Box::new);
        let arena = current::open(py, options, &statement.line, statement.attachment);
        Ok(Self { arena, statement, context, watcher, screen })
    }

    fn stop_being_current(&self, py: Python<'_>) {
        current::close(py, &self.arena, self.context.as_ptr() as usize);
    }
}

/// Dynamo runs a function eagerly where it cannot trace it, yet still traces the callees, in which
/// `keep` does nothing. So the arena must do nothing either.
fn is_inside_compile(py: Python<'_>) -> PyResult<bool> {
    Ok(cpython::is_under_frame_hook(py) && callbacks(py).frame_callback(py)?.is_some())
}

fn finish(py: Python<'_>, arena: &Rc<Arena>) {
    members::escape_all(py, arena);
    arena.finish();
    if let Some(profile) = arena.attribution.as_ref().filter(|_| arena.options.has_profile()) {
        profile.close(py);
    }
}

/// `unscoped()` for the library's own work.
pub(crate) struct Unscoped<'py>(Python<'py>, Entered);

impl<'py> Unscoped<'py> {
    pub(crate) fn enter(py: Python<'py>) -> PyResult<Self> {
        let mut statement = Statement::entering(py);
        statement.attachment = Attachment::Floating;
        let options = Options { purpose: Purpose::Unscoped, ..Options::default() };
        Ok(Self(py, Entered::new(py, options, statement)?))
    }
}

impl Drop for Unscoped<'_> {
    fn drop(&mut self) {
        self.1.stop_being_current(self.0);
    }
}
