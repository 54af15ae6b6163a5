//! The class behind `arena`, `unscoped` and `leak_check`.
//!
//! `__enter__` and `__exit__` are native, so that no Ctrl-C can fall between them and the block.

use std::collections::BTreeMap;
use std::rc::Rc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyCode, PyDict};
use torcharena_core::budget::Device;
use torcharena_core::os::thread_exit::ParkOnExit;
use torcharena_core::scope::Stats;

use super::arguments::{self, Given};
use super::limit;
use crate::arenas::{Options, Purpose};
use crate::blocks::{Block, is_out_of_memory, members};
use crate::cpython;
use crate::hooks::{Feature, features_of, require};
use crate::host::{Finding, Trace, callbacks, host};
use crate::inspect::history::{self, History};
use crate::inspect::{self, Extent, Subject, peak, trace, watch};
use crate::owners::threads;

#[pyclass(subclass, frozen, weakref, name = "Arena", module = "torcharena._native")]
pub(super) struct ArenaObject(Block);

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
        let mut options = Options {
            name: name.map(arguments::name).transpose()?.map(Rc::from),
            limit: limit.map(limit::limit).transpose()?.unwrap_or_default(),
            spill: arguments::spill(spill)?,
            policy: arguments::policy(release)?,
            free_graphs: arguments::flag("free_graphs", free_graphs)?,
            dry_run: arguments::flag("dry_run", dry_run)?,
            profile: arguments::flag("profile", profile)?,
            ..Options::default()
        };
        if let Some(name) =
            options.name.as_ref().filter(|it| limit.is_none() && limit::looks_like_size(it))
        {
            return Err(PyValueError::new_err(format!(
                "an arena's first argument is its name, and {name:?} reads as a size. For a limit, \
                 write limit={name:?}. For a name, add a word to it."
            )));
        }
        // It then covers the work that its block starts, and the CPU's blocks can move.
        if options.spill.is_some() && options.limit.on(Device::CPU).is_none() {
            options.limit.set(Device::CPU, usize::MAX);
        }
        self.0.with_options(py, |own| *own = options)
    }

    fn _set_purpose(&self, py: Python<'_>, purpose: Purpose, stacks: bool) -> PyResult<()> {
        self.0.with_options(py, |options| (options.purpose, options.stacks) = (purpose, stacks))
    }

    fn _has_limit_and_profile(&self, py: Python<'_>) -> PyResult<(bool, bool)> {
        self.0.with_options(py, |options| (!options.limit.is_empty(), options.profile))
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
        let (py, block) = (slf.py(), &slf.get().0);
        if host(py).enabled {
            let mut features = block.with_options(py, |options| features_of(options))?;
            features.try_for_each(|feature| require(py, feature))?;
        }
        block.enter(py)?;
        Ok(slf)
    }

    fn __exit__(
        slf: &Bound<'_, Self>,
        _class: &Bound<'_, PyAny>,
        error: Option<&Bound<'_, PyAny>>,
        _traceback: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, _parking) = (slf.py(), ParkOnExit::new());
        if let Some(error) = error
            && let Some(arena) = slf.get().0.arena(py)
            && is_out_of_memory(error)
        {
            drop(trace::advise(&arena, error));
        }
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
            require(obj.py(), Feature::Release)?;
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

    /// The fields of `ArenaStats`, in order.
    fn _stats(&self, device: &Bound<'_, PyAny>) -> PyResult<(u64, u64, u64, u64, usize, usize)> {
        let _call = threads::begin_call(device.py())?;
        let (arena, device) = (self.0.arena(device.py()), limit::device(device)?);
        let stats = arena.map(|arena| arena.ledger.stats_on(device)).unwrap_or_default();
        let Stats { born, released, kept, escaped, live_bytes, peak_bytes, .. } = stats;
        Ok((born, released, kept, escaped, live_bytes, peak_bytes))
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
            true => inspect::take_fully(py, &subject),
            false => inspect::take(py, &subject, Extent::Variables, None),
        }
    }

    /// Says whether it is an out-of-memory error, or wraps one.
    fn _explain(&self, error: &Bound<'_, PyAny>) -> PyResult<bool> {
        let _call = threads::begin_call(error.py())?;
        Ok(self.0.explain(error))
    }

    fn _traces(&self, py: Python<'_>, wants_refusal: bool) -> Vec<Trace> {
        self.0.arena(py).map(|arena| trace::take(py, &arena, wants_refusal)).unwrap_or_default()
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
