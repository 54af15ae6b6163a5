//! The class behind `arena`, `unscoped` and `leak_check`.
//!
//! `__enter__` and `__exit__` are native, so that no Ctrl-C can fall between them and the block.

use std::collections::BTreeMap;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::{PyCode, PyDict};

use super::arguments::{self, Given};
use super::limit;
use crate::budget::Device;
use crate::os::thread_exit::ParkOnExit;
use crate::python::block::{Block, members};
use crate::python::census::history::{self, History};
use crate::python::census::{self, Extent, Subject, peak, watch};
use crate::python::cpython;
use crate::python::host::{Finding, callbacks};
use crate::python::owned::threads;
use crate::python::tracking::{Options, Purpose};
use crate::scope::Stats;

#[pyclass(subclass, frozen, weakref, name = "Arena", module = "torcharena._native")]
pub(super) struct ArenaObject(Block);

/// The fields of `arena.stats`.
#[derive(IntoPyObject)]
struct ArenaStats {
    born: u64,
    released: u64,
    kept: u64,
    escaped: u64,
    live_bytes: usize,
    peak_bytes: usize,
}

#[pymethods]
impl ArenaObject {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyAny>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self(Block::new())
    }

    #[pyo3(signature = (name=None, *, limit=None, spill=None, release=Given(None), free_graphs=Given(None), dry_run=Given(None), profile=Given(None)))]
    #[allow(clippy::too_many_arguments)]
    fn __init__(
        &self,
        py: Python<'_>,
        name: Option<&Bound<'_, PyAny>>,
        limit: Option<&Bound<'_, PyAny>>,
        spill: Option<&Bound<'_, PyAny>>,
        release: Given,
        free_graphs: Given,
        dry_run: Given,
        profile: Given,
    ) -> PyResult<()> {
        let options = Options {
            name: name.map(arguments::name).transpose()?.map(Rc::from),
            limit: limit.map(limit::limit).transpose()?.unwrap_or_default(),
            spill: super::spill::spill(spill, limit.is_some())?,
            policy: arguments::policy(release)?,
            free_graphs: arguments::flag("free_graphs", free_graphs)?,
            dry_run: arguments::flag("dry_run", dry_run)?,
            profile: arguments::flag("profile", profile)?,
            ..Options::default()
        };
        if let Some(name) =
            options.name.as_ref().filter(|it| limit.is_none() && limit::looks_like_size(it))
        {
            let text = format!(
                "arena({name:?}) has that as its name, and has no limit. Write arena(limit={name:?})."
            );
            callbacks(py).warn_once(py, &text, (&cpython::user_line(py, None)).into())?;
        }
        self.0.with_options(py, |own| *own = options)
    }

    fn _set_purpose(&self, py: Python<'_>, purpose: Purpose, stacks: bool) -> PyResult<()> {
        self.0.with_options(py, |options| (options.purpose, options.stacks) = (purpose, stacks))
    }

    /// Takes the options of a decorator, for one call of the function with this `code`.
    fn _copy_options(
        &self,
        py: Python<'_>,
        decorator: &Self,
        code: Option<&Bound<'_, PyCode>>,
    ) -> PyResult<()> {
        let options = decorator.0.with_options(py, |options| options.clone())?;
        let line = code.and_then(cpython::first_line);
        self.0.with_options(py, |own| *own = Options { line, ..options })
    }

    fn __enter__(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let _call = threads::begin_call(slf.py())?;
        slf.get().0.enter(slf.py())?;
        Ok(slf)
    }

    fn __exit__(
        slf: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        error: &Bound<'_, PyAny>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let _parking = ParkOnExit::new();
        let (py, error) = (slf.py(), Some(error).filter(|error| !error.is_none()));
        let ended = slf.get().0.end(py, error, || callbacks(py).check_for_leaks(py, slf))?;
        ended.map_or(Ok(()), |arena| watch::after_pass(py, &arena))
    }

    /// Hands the tensors and handles in `obj` to the enclosing arena, or to none. Returns `obj`.
    fn escape<'py>(&self, obj: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let _call = threads::begin_call(obj.py())?;
        if let Some(arena) = self.0.open_arena(obj.py(), "escape")? {
            members::escape(&arena, &obj);
        }
        Ok(obj)
    }

    /// The arena will release the tensors and handles in `obj` at its end. Returns `obj`.
    fn adopt<'py>(&self, obj: Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let _call = threads::begin_call(obj.py())?;
        if let Some(arena) = self.0.open_arena(obj.py(), "adopt")? {
            members::adopt(&arena, &obj)?;
        }
        Ok(obj)
    }

    /// The bytes that `spill` has moved out, by device.
    fn _spilled(&self, py: Python<'_>) -> BTreeMap<String, usize> {
        let arena = self.0.arena(py);
        let moved = arena.iter().flat_map(|it| &it.spilling).flat_map(|it| it.moved());
        moved.map(|(device, bytes)| (device.to_string(), bytes)).collect()
    }

    #[pyo3(signature = (device=None))]
    fn _stats(&self, py: Python<'_>, device: Option<&Bound<'_, PyAny>>) -> PyResult<ArenaStats> {
        let _call = threads::begin_call(py)?;
        let device = device.map_or(Ok(Device::CPU), limit::device)?;
        let Stats { born, released, kept, escaped, live_bytes, peak_bytes } =
            self.0.arena(py).map(|arena| arena.ledger.stats_on(device)).unwrap_or_default();
        Ok(ArenaStats { born, released, kept, escaped, live_bytes, peak_bytes })
    }

    /// "cpu", then each GPU that was asked for memory in the arena.
    fn _devices(&self, py: Python<'_>) -> Vec<String> {
        let devices = self.0.arena(py).map_or(vec![Device::CPU], |arena| arena.account().devices());
        devices.iter().map(Device::to_string).collect()
    }

    /// The groups of what was born in the arena and is alive.
    fn _census<'py>(
        &self,
        py: Python<'py>,
        globals: Option<Bound<'py, PyDict>>,
        searches_heap: bool,
    ) -> PyResult<Vec<Finding>> {
        let _parking = ParkOnExit::new();
        let Some(arena) = &self.0.arena(py) else { return Ok(Vec::new()) };
        let subject = Subject::Arena { arena, globals };
        match searches_heap {
            true => census::take_fully(py, &subject),
            false => census::take(py, &subject, Extent::Variables, None),
        }
    }

    fn _explain(&self, error: &Bound<'_, PyAny>) -> PyResult<()> {
        let _call = threads::begin_call(error.py())?;
        self.0.explain(error);
        Ok(())
    }

    /// `None` without `profile=True`.
    fn _profile(&self, py: Python<'_>) -> PyResult<Option<peak::Profile>> {
        let _call = threads::begin_call(py)?;
        Ok(self.0.arena(py).and_then(|arena| peak::take(py, &arena)))
    }

    fn _history(&self, py: Python<'_>) -> History {
        self.0.arena(py).and_then(|arena| history::take(&arena)).unwrap_or_default()
    }
}
