//! The class behind `arena`, `unscoped` and `leak_check`.
//!
//! `__enter__` and `__exit__` are native, so that no Ctrl-C can fall between them and the block.

use std::mem;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyCode, PyDict, PyFrame};

use super::arguments::{self, Given};
use super::functions::releasable;
use crate::budget::Bytes;
use crate::python::block::exit;
use crate::python::block::statement::Statement;
use crate::python::census::watch;
use crate::python::census::{self, Finding, Subject};
use crate::python::cpython::gil::{Gil, address};
use crate::python::cpython::{self, Frame, Thread};
use crate::python::host::{ArenaError, LineTuple, host, line_tuple, presenter};
use crate::python::owned::threads;
use crate::python::reach::search::{Reach, search};
use crate::python::release::tombstone;
use crate::python::tracking::arena::{Anchor, Arena, Options, Purpose, Sites};
use crate::python::tracking::births::{BIRTHS, Escape};
use crate::python::tracking::current;
use crate::python::tracking::hooks;
use crate::scope::Stats;

static SITES: Gil<Sites> = Gil::new(Sites::new());

struct Entered {
    arena: Rc<Arena>,
    statement: Statement,
    /// Held so that its address goes on naming this task.
    context: Py<PyAny>,
}

enum Stage {
    Ready(Options),
    Open(Entered),
    /// `None` where arenas do nothing: under `TORCHARENA=off`, and inside `torch.compile`.
    Done(Option<Rc<Arena>>),
}

type StatsTuple = (u64, u64, u64, u64, usize, usize);
type RowTuple = (LineTuple, Option<LineTuple>, Option<String>, u64, StatsTuple);

fn stats_tuple(
    Stats { born, released, kept, escaped, live_bytes, peak_bytes }: Stats,
) -> StatsTuple {
    (born, released, kept, escaped, live_bytes, peak_bytes)
}

#[pyclass(subclass, frozen, weakref, name = "Arena", module = "torcharena._native")]
pub(super) struct ArenaObject(Gil<Stage>);

#[pymethods]
impl ArenaObject {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self(Gil::new(Stage::Ready(Options::default())))
    }

    #[pyo3(signature = (name=None, *, limit=None, release=Given(None), free_graphs=Given(None), dry_run=Given(None)))]
    fn __init__(
        &self,
        py: Python<'_>,
        name: Option<&Bound<'_, PyAny>>,
        limit: Option<&Bound<'_, PyAny>>,
        release: Given,
        free_graphs: Given,
        dry_run: Given,
    ) -> PyResult<()> {
        let options = Options {
            name: name.map(arguments::name).transpose()?.map(Rc::from),
            limit: limit.map(arguments::limit).transpose()?,
            policy: arguments::policy(release)?,
            free_graphs: arguments::flag("free_graphs", free_graphs)?,
            dry_run: arguments::flag("dry_run", dry_run)?,
            ..Options::default()
        };
        self.with_options(py, |own| *own = options)
    }

    fn _set_purpose(&self, py: Python<'_>, purpose: &str, stacks: bool) -> PyResult<()> {
        let purpose = match purpose {
            "hide" => Purpose::Hide,
            "check" => Purpose::Check,
            _ => Purpose::Observe,
        };
        self.with_options(py, |options| (options.purpose, options.stacks) = (purpose, stacks))
    }

    /// Takes the options of a decorator, for one call of the function with this `code`.
    fn _copy_options(
        &self,
        py: Python<'_>,
        decorator: &Self,
        code: Option<&Bound<'_, PyCode>>,
    ) -> PyResult<()> {
        let options = decorator.with_options(py, |options| options.clone())?;
        let line = code.and_then(cpython::first_line);
        self.with_options(py, |own| *own = Options { line, ..options })
    }

    fn _tie_to(&self, frame: &Bound<'_, PyFrame>) -> PyResult<()> {
        self.with_options(frame.py(), |options| options.tied_to = Some(Frame::of(frame).call()))
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let (py, this) = (slf.py(), slf.get());
        threads::catch_up(py)?;
        let options = this.with_options(py, |options| options.clone())?;
        let stage = match host(py).enabled && !is_inside_compile(py)? {
            true => Stage::Open(Entered::new(py, options, Statement::entering(py))?),
            false => Stage::Done(None),
        };
        *this.0.write(py) = stage;
        Ok(slf)
    }

    fn __exit__(
        slf: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, error) = (slf.py(), Some(error).filter(|error| !error.is_none()));
        let Some(entered) = slf.get().leave(py)? else { return Ok(()) };
        let (arena, purpose) = (&entered.arena, entered.arena.options.purpose);
        if purpose == Purpose::Hide || arena.is_inherited() {
            return Ok(());
        }
        let mut failures = exit::release_members(py, arena, &entered.statement, error);
        let checked = match (purpose, error) {
            (Purpose::Check, None) if arena.may_have_survivors() => {
                slf.call_method0("_check").map(drop)
            }
            _ => Ok(()),
        };
        finish(py, arena);
        failures.add(threads::catch_up(py));
        failures.into_result(py, error)?;
        checked?;
        if error.is_none() {
            warn_of_rehearsed_limit(py, arena)?;
            watch::after_pass(py, arena)?;
        }
        Ok(())
    }

    /// Hands the tensors and handles in `obj` to the enclosing arena, or to none. Returns `obj`.
    fn escape<'py>(&self, obj: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = obj.py();
        let Some(arena) = self.open_arena(py, "escape")? else { return Ok(obj) };
        for object in search(&obj, Reach::Generous).objects() {
            let how = Escape { on_purpose: true, foreign_bytes: exit::foreign_bytes(object) };
            BIRTHS.write(py).escape(&arena, address(object), how);
        }
        Ok(obj)
    }

    /// The arena will release the tensors and handles in `obj` at its end. Returns `obj`.
    fn adopt<'py>(&self, obj: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = obj.py();
        let Some(arena) = self.open_arena(py, "adopt")? else { return Ok(obj) };
        let found = releasable(&obj, "adopt")?;
        let tensors = found
            .tensors
            .iter()
            .filter(|it| !tombstone::is_released(it))
            .map(|it| (address(it), false));
        let handles =
            found.handles.iter().filter(|it| it.get().is_open()).map(|it| (address(it), true));
        for (address, is_handle) in tensors.chain(handles) {
            // SAFETY: the hooks are installed, and both they and handles remove their records.
            unsafe { BIRTHS.write(py).adopt(&arena, address, is_handle) };
        }
        Ok(obj)
    }

    fn _stats(&self, py: Python<'_>) -> PyResult<StatsTuple> {
        threads::catch_up(py)?;
        Ok(stats_tuple(self.arena(py).map(|arena| arena.ledger.stats()).unwrap_or_default()))
    }

    /// The groups of what was born in the arena and is alive, and the number of births so far.
    fn _census<'py>(
        &self,
        py: Python<'py>,
        globals: Option<Bound<'py, PyDict>>,
    ) -> PyResult<(Vec<Finding>, u64)> {
        let Some(arena) = &self.arena(py) else { return Ok((Vec::new(), 0)) };
        let findings = census::take(py, &Subject::Arena { arena, globals })?;
        Ok((findings, BIRTHS.read(py).serial))
    }

    /// Memory over time, and the arena tree with this arena first. Call it once, at the end.
    fn _history(&self, py: Python<'_>) -> (Vec<(f64, usize)>, Vec<RowTuple>) {
        let Some(arena) = self.arena(py) else { return Default::default() };
        let Some(recorder) = &arena.recorder else { return Default::default() };
        arena.record_pass();
        let mut rows: Vec<_> = recorder.rows.take().into_values().collect();
        rows.sort_by_key(|row| (row.line != arena.site.line, row.line.id));
        let rows = rows.into_iter().map(|row| {
            let name = row.name.as_deref().map(String::from);
            (
                line_tuple(row.line),
                row.parent.map(line_tuple),
                name,
                row.passes,
                stats_tuple(row.totals),
            )
        });
        (recorder.timeline.borrow().until_now(recorder.budget.meter.live()), rows.collect())
    }
}

impl ArenaObject {
    fn with_options<R>(&self, py: Python<'_>, work: impl FnOnce(&mut Options) -> R) -> PyResult<R> {
        match &mut *self.0.write(py) {
            Stage::Ready(options) => Ok(work(options)),
            _ => Err(ArenaError::new_err(
                "an arena is entered only once. Make a new one for each block.",
            )),
        }
    }

    fn arena(&self, py: Python<'_>) -> Option<Rc<Arena>> {
        match &*self.0.read(py) {
            Stage::Ready(_) => None,
            Stage::Open(entered) => Some(entered.arena.clone()),
            Stage::Done(arena) => arena.clone(),
        }
    }

    /// `None` for an arena that does nothing, or that a fork inherited.
    fn open_arena(&self, py: Python<'_>, method: &str) -> PyResult<Option<Rc<Arena>>> {
        threads::catch_up(py)?;
        match &*self.0.read(py) {
            Stage::Open(Entered { arena, .. }) => Ok((arena.is_open()
                && arena.options.purpose != Purpose::Hide)
                .then(|| arena.clone())),
            Stage::Done(None) => Ok(None),
            _ => Err(ArenaError::new_err(format!(
                "{method}() must be called inside the arena's block"
            ))),
        }
    }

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

impl Drop for ArenaObject {
    /// Nobody can close the arena now, so it ends here and releases nothing.
    fn drop(&mut self) {
        if let Stage::Open(entered) = self.0.get_mut() {
            // SAFETY: Python objects are deallocated under the GIL.
            let py = unsafe { Python::assume_attached() };
            entered.stop_being_current(py);
            finish(py, &entered.arena);
        }
    }
}

impl Entered {
    fn new(py: Python<'_>, options: Options, statement: Statement) -> PyResult<Self> {
        if options.purpose != Purpose::Hide {
            hooks::install(py)?;
        }
        threads::register(py)?;
        let context = Thread::context(py)?.unbind();
        let site = SITES.write(py).at(options.line.unwrap_or(statement.line));
        let parent = current::current(py);
        let anchor = options.tied_to.map_or(statement.anchor, Anchor::Resumable);
        let arena = Rc::new(Arena::open(options, parent, site, anchor, current::id()));
        current::push(py, arena.clone());
        Ok(Self { arena, statement, context })
    }

    fn stop_being_current(&self, py: Python<'_>) {
        current::close(py, &self.arena, self.context.as_ptr() as usize);
    }
}

/// Dynamo runs a function eagerly where it cannot trace it, yet still traces the callees, in which
/// `keep` does nothing. So the arena must do nothing either.
fn is_inside_compile(py: Python<'_>) -> PyResult<bool> {
    Ok(cpython::is_under_frame_hook(py) && !presenter(py).call_method0("frame_callback")?.is_none())
}

fn finish(py: Python<'_>, arena: &Rc<Arena>) {
    exit::let_escape(py, arena);
    arena.ledger.budget.close();
    arena.record_pass();
}

fn warn_of_rehearsed_limit(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let peak = arena.ledger.budget.account().meter.peak();
    let Some(limit) = arena.options.limit.filter(|&limit| arena.options.dry_run && peak > limit)
    else {
        return Ok(());
    };
    let text = format!(
        "{} would have run out of memory: it used {}, and its limit is {}.",
        arena.describe(),
        Bytes(peak),
        Bytes(limit)
    );
    presenter(py).call_method1("warn_once", (text, line_tuple(arena.site.line))).map(drop)
}

/// `unscoped()` for the library's own work.
pub(crate) struct Hidden<'py>(Python<'py>, Entered);

impl<'py> Hidden<'py> {
    pub(crate) fn enter(py: Python<'py>) -> PyResult<Self> {
        let mut statement = Statement::entering(py);
        statement.anchor = Anchor::Floating;
        let options = Options { purpose: Purpose::Hide, ..Options::default() };
        Ok(Self(py, Entered::new(py, options, statement)?))
    }
}

impl Drop for Hidden<'_> {
    fn drop(&mut self) {
        self.1.stop_being_current(self.0);
    }
}
