//! The life of a `Budget` object, which any number of threads and tasks may be in at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::out_of_memory::{clear_finished_frames, is_out_of_memory};
use super::statement::Statement;
use super::unenforced;
use crate::budget::SharedBudget;
use crate::leaks::Line;
use crate::python::cpython::{self, AnyThreadWithGil, CallId, Frame, Gil, ThisThread};
use crate::python::host::{ArenaError, callbacks, host};
use crate::python::tracking::budgets::Cover;
use crate::python::tracking::{Limit, hooks};

pub(crate) struct BudgetBlocks {
    pub(crate) budget: Arc<SharedBudget>,
    limit: Limit,
    state: Gil<State>,
}

struct State {
    /// Where the budget was made.
    line: Line,
    /// By their covers' ids.
    open: FxHashMap<usize, Open>,
    /// Those ids, by the call that entered them and then by number.
    by_call: FxHashMap<Option<CallId>, BTreeMap<u64, usize>>,
    entered: u64,
}

struct Open {
    cover: Cover,
    line: Line,
    call: Option<CallId>,
    number: u64,
}

// SAFETY: lines are copied and dropped only under the GIL, and frames are only named.
unsafe impl AnyThreadWithGil for State {}

impl BudgetBlocks {
    pub(crate) fn new(py: Python<'_>, limit: Limit, name: Option<String>) -> Self {
        let line = cpython::user_line(py, None);
        let description = match name {
            Some(name) => format!("The budget {name:?} made at {line}"),
            None => format!("The budget made at {line}"),
        };
        let budget = Arc::new(SharedBudget::new(&limit.by_device, Some(description)));
        Self {
            budget,
            limit,
            state: Gil::new(State {
                line,
                open: FxHashMap::default(),
                by_call: FxHashMap::default(),
                entered: 0,
            }),
        }
    }

    pub(crate) fn enter(&self, py: Python<'_>) -> PyResult<()> {
        if !host(py).enabled {
            return Ok(());
        }
        hooks::install(py)?;
        let Statement { line, generator, .. } = Statement::entering(py);
        unenforced::warn_if_uncountable(py, &self.limit, &line)?;
        let cover = Cover::begin(py, Some(self.budget.clone()), generator)?;
        let state = &mut *self.state.write(py);
        state.entered += 1;
        let (call, number) = (caller(py), state.entered);
        state.by_call.entry(call).or_default().insert(number, cover.id());
        state.open.insert(cover.id(), Open { cover, line, call, number });
        Ok(())
    }

    pub(crate) fn exit(&self, py: Python<'_>, error: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        if !host(py).enabled {
            return Ok(());
        }
        let Some(Open { cover, line, .. }) = self.state.write(py).take_ending(py) else {
            return Err(ArenaError::new_err("this budget has not been entered"));
        };
        let has_moved =
            !cover.follows_generator() && !cover.is_in_this_context(py) && !cover.is_inherited();
        cover.end(py)?;
        if let Some(error) = error {
            if is_out_of_memory(error) {
                clear_finished_frames(error);
            }
            return Ok(());
        }
        let name = self.budget.description.as_deref().unwrap_or_default();
        if has_moved {
            let text = format!(
                "{name} was entered in one context and left in another, so the work in between was \
                 not covered. If this is a FastAPI dependency, make it `async def`."
            );
            callbacks(py).warn_once(py, &text, (&line).into())?;
        }
        let Some(problem) = unenforced::on_unnamed_gpu(&self.limit, self.budget.account()) else {
            return Ok(());
        };
        let made = (&self.state.read(py).line).into();
        callbacks(py).warn_once(py, &format!("{name} {problem}"), made)
    }
}

impl State {
    /// A `with` ends in the call that began it. One that a wrapper entered is known by its context.
    fn take_ending(&mut self, py: Python<'_>) -> Option<Open> {
        let own = self.by_call.get(&caller(py)).and_then(|ids| ids.values().next_back().copied());
        let by_context = || Cover::innermost(py, |id| self.open.contains_key(id));
        let newest = || self.open.values().max_by_key(|it| it.number).map(|it| it.cover.id());
        let id = own.or_else(by_context).or_else(newest)?;
        let ending = self.open.remove(&id)?;
        let ids = self.by_call.get_mut(&ending.call)?;
        ids.remove(&ending.number);
        if ids.is_empty() {
            self.by_call.remove(&ending.call);
        }
        Some(ending)
    }
}

fn caller(py: Python<'_>) -> Option<CallId> {
    ThisThread::attached(py).frames().next().map(Frame::call)
}
