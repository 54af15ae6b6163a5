//! The life of an `arena` object: configured, entered once, and ended.

use std::mem;
use std::rc::Rc;

use pyo3::prelude::*;

use super::limit::{self, InForce};
use super::out_of_memory::{failures, is_out_of_memory};
use super::statement::Statement;
use super::{exit, members, opening, profiling};
use crate::arenas::{Arena, Attachment, Options, Policy, Purpose, current};
use crate::cpython::{self, Gil, ThisThread};
use crate::host::{ArenaError, callbacks, host};
use crate::limits::covers::{self, Covering};
use crate::limits::refusal;
use crate::owners::threads;
use crate::profile;

pub struct Block(Gil<Stage>);

enum Stage {
    Ready(Options),
    Open(Entered),
    /// `None` where arenas do nothing: under `TORCHARENA=off`, and inside `torch.compile` unless
    /// they have a limit.
    Done(Option<Rc<Arena>>),
}

struct Entered {
    arena: Rc<Arena>,
    statement: Statement,
    /// Held so that its address goes on naming this task.
    context: Py<PyAny>,
    /// Passes its limit on to the work that the block starts, or for `unscoped()` hides all limits.
    cover: Option<Box<InForce>>,
}

impl Block {
    pub fn new() -> Self {
        // SAFETY: arenas and lines are copied and dropped only under the GIL, and frames are only
        // named.
        Self(unsafe { Gil::with_counts(Stage::Ready(Options::default())) })
    }

    /// Fails once the block has been entered.
    pub fn with_options<R>(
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
    pub fn enter(&self, py: Python<'_>) -> PyResult<()> {
        let mut options = self.with_options(py, |options| options.clone())?;
        let (statement, has_limit) = (Statement::entering(py), !options.limit.is_empty());
        let stage = if !host(py).enabled {
            if has_limit || options.purpose == Purpose::LeakCheck {
                let what = if has_limit { "limit" } else { "leak_check()" };
                let line = options.line.as_ref().unwrap_or(&statement.line);
                callbacks(py).warn_of_being_off(py, what, line.into())?;
            }
            Stage::Done(None)
        } else if !is_inside_compile(py)? {
            Stage::Open(Entered::new(py, options, statement)?)
        } else if has_limit {
            (options.policy, options.free_graphs) = (Policy::None, false);
            Stage::Open(Entered::new(py, options, statement)?)
        } else {
            Stage::Done(None)
        };
        *self.0.write(py) = stage;
        Ok(())
    }

    /// Releases what the options say, and lets the rest escape. For a `leak_check`, `check` runs
    /// between the two. Returns the arena if its block ended without an error.
    #[inline]
    pub fn end<'py>(
        &self,
        py: Python<'py>,
        error: Option<&Bound<'py, PyAny>>,
        check: impl FnOnce() -> PyResult<()>,
    ) -> PyResult<Option<Rc<Arena>>> {
        let Some(Entered { arena, statement, cover, .. }) = self.leave(py)? else {
            return Ok(None);
        };
        let has_missed = statement.is_in_manager
            && arena.options.covers_other_work()
            && cover.as_ref().is_some_and(|it| it.covering.has_missed_its_block(py));
        let has_cover = cover.is_some();
        let uncovered = cover.map_or(Ok(()), |cover| cover.end(py));
        if arena.options.purpose == Purpose::Unscoped || arena.is_inherited() {
            return uncovered.map(|()| None);
        }
        if arena.options.has_profile() {
            profiling::bring_up_to_date(py, &arena);
        }
        let mut failures = exit::release_members(py, &arena, &statement, error);
        let checked = match (arena.options.purpose, error) {
            (Purpose::LeakCheck, None) if arena.may_have_survivors() => check(),
            _ => Ok(()),
        };
        finish(py, &arena, !has_cover);
        failures.add(threads::run_deferred(py));
        failures.into_result(py, error)?;
        uncovered.and(checked)?;
        if error.is_some() {
            return Ok(None);
        }
        if has_missed {
            return Err(limit::missed_its_block(&arena.describe()));
        }
        if arena.options.dry_run {
            limit::warn_after_dry_run(py, &arena)?;
        }
        Ok(Some(arena))
    }

    /// Gives an out-of-memory error the note that it would get by leaving the block. Says whether
    /// the error is one, or stands for one.
    pub fn explain(&self, error: &Bound<'_, PyAny>) -> bool {
        if let Some(arena) = self.arena(error.py()).filter(|_| is_out_of_memory(error)) {
            drop(refusal::add_note(&arena, error));
        }
        !failures(error).is_empty()
    }

    /// During the block and after it.
    pub fn arena(&self, py: Python<'_>) -> Option<Rc<Arena>> {
        match &*self.0.read(py) {
            Stage::Ready(_) => None,
            Stage::Open(entered) => Some(entered.arena.clone()),
            Stage::Done(arena) => arena.clone(),
        }
    }

    /// For a `method` that works only during the block. `None` for an arena that does nothing, or
    /// that a fork inherited.
    pub fn open_arena(&self, py: Python<'_>, method: &str) -> PyResult<Option<Rc<Arena>>> {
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
            // SAFETY: a `Block` is part of a Python object, and those are deallocated under the
            // GIL.
            let py = unsafe { Python::assume_attached() };
            entered.abandon(py);
            finish(py, &entered.arena, true);
        }
    }
}

impl Entered {
    #[inline]
    fn new(py: Python<'_>, options: Options, statement: Statement) -> PyResult<Self> {
        if options.needs_attribution() {
            profile::prepare(py)?;
        }
        threads::register(py)?;
        let context = ThisThread::context(py)?.unbind();
        limit::prepare(py, &options.limit, &statement.line)?;
        let arena = opening::open(py, options, &statement.line, statement.attachment)?;
        let mut entered = Self { arena, statement, context, cover: None };
        entered.begin_cover(py).inspect_err(|_| entered.stop_being_current(py))?;
        Ok(entered)
    }

    #[inline]
    fn begin_cover(&mut self, py: Python<'_>) -> PyResult<()> {
        let (arena, generator) = (&self.arena, self.statement.generator);
        let covering = match &arena.limited {
            Some(own) if arena.options.covers_other_work() => {
                Covering::of_arena(py, own.clone(), generator)?
            }
            // A suspended generator would go on hiding the limits from its consumer.
            _ if arena.options.purpose == Purpose::Unscoped
                && generator.is_none()
                && covers::any_is_open() =>
            {
                Covering::of_unscoped(py)?
            }
            _ => return Ok(()),
        };
        let (arena, attachment) = (Some(arena.clone()), self.statement.attachment);
        self.cover = Some(Box::new(InForce { covering, arena, attachment }));
        Ok(())
    }

    fn stop_being_current(&self, py: Python<'_>) {
        current::close(py, &self.arena, self.context.as_ptr() as usize);
    }

    /// For where no error can be raised.
    fn abandon(&mut self, py: Python<'_>) {
        self.stop_being_current(py);
        if let Some(mut cover) = self.cover.take() {
            drop(cover.covering.leave_context(py));
        }
    }
}

/// Dynamo runs a function eagerly where it cannot trace it, yet still traces the callees, in which
/// `keep` does nothing. So the arena must release nothing either.
fn is_inside_compile(py: Python<'_>) -> PyResult<bool> {
    Ok(cpython::is_under_frame_hook(py) && callbacks(py).frame_callback(py)?.is_some())
}

/// An arena's cover closes its account, since the limit may outlast the block.
fn finish(py: Python<'_>, arena: &Rc<Arena>, closes_account: bool) {
    members::escape_all(py, arena);
    if closes_account {
        arena.ledger.budget.close();
    }
    arena.finish();
    if let Some(profile) = arena.attribution.as_ref().filter(|_| arena.options.has_profile()) {
        profile.close(py);
    }
}

/// `unscoped()` for the library's own work.
pub struct Unscoped<'py>(Python<'py>, Entered);

impl<'py> Unscoped<'py> {
    pub fn enter(py: Python<'py>) -> PyResult<Self> {
        let mut statement = Statement::entering(py);
        statement.attachment = Attachment::Floating;
        let options = Options { purpose: Purpose::Unscoped, ..Options::default() };
        Ok(Self(py, Entered::new(py, options, statement)?))
    }
}

impl Drop for Unscoped<'_> {
    fn drop(&mut self) {
        self.1.abandon(self.0);
    }
}
