//! The life of a `Budget` object, which any number of threads and tasks may be in at once.

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_core::budget::{Limits, SharedBudget};

use super::limit::{self, InForce};
use super::out_of_memory;
use super::statement::Statement;
use crate::cpython::{self, CallId, Frame, Gil, ThisThread};
use crate::host::{ArenaError, callbacks, host};
use crate::limits::covers::Covering;

pub struct BudgetBlocks {
    pub budget: Arc<SharedBudget>,
    state: Gil<State>,
}

#[derive(Default)]
struct State {
    /// By their coverings' ids.
    open: FxHashMap<usize, Open>,
    /// Those ids, by the call that entered them and then by number.
    by_call: FxHashMap<Option<CallId>, BTreeMap<u64, usize>>,
    entered: u64,
}

struct Open {
    limit: InForce,
    is_in_manager: bool,
    call: Option<CallId>,
    number: u64,
}

impl BudgetBlocks {
    pub fn new(py: Python<'_>, limits: Limits, name: Option<String>) -> Self {
        let line = cpython::user_line(py, None);
        let description = match name {
            Some(name) => format!("The budget {name:?} made at {line}"),
            None => format!("The budget made at {line}"),
        };
        let budget = Arc::new(SharedBudget::new(limits, description));
        // SAFETY: it holds no arena, and frames are only named.
        Self { budget, state: unsafe { Gil::with_counts(State::default()) } }
    }

    pub fn enter(&self, py: Python<'_>) -> PyResult<()> {
        let Statement { line, generator, attachment, is_in_manager, .. } = Statement::entering(py);
        if !host(py).enabled {
            return callbacks(py).warn_of_being_off(py, "Budget", (&line).into());
        }
        limit::prepare(py, &self.budget.limits, &line)?;
        let covering = Covering::of_budget(py, self.budget.clone(), generator)?;
        let state = &mut *self.state.write(py);
        state.entered += 1;
        let (id, call, number) = (covering.id(), caller(py), state.entered);
        state.by_call.entry(call).or_default().insert(number, id);
        let limit = InForce { covering, arena: None, attachment };
        state.open.insert(id, Open { limit, is_in_manager, call, number });
        Ok(())
    }

    pub fn exit(&self, py: Python<'_>, error: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        if !host(py).enabled {
            return Ok(());
        }
        let Some(Open { limit, is_in_manager, .. }) = self.state.write(py).take_ending(py) else {
            return Err(ArenaError::new_err("this budget has not been entered"));
        };
        let has_missed = is_in_manager
            && !self.budget.limits.is_empty()
            && limit.covering.has_missed_its_block(py);
        limit.end(py)?;
        match error {
            Some(error) => out_of_memory::clear_failed_calls(error),
            None if has_missed => return Err(limit::missed_its_block(&self.budget.description)),
            None => {}
        }
        Ok(())
    }
}

impl State {
    /// A `with` ends in the call that began it. One that a wrapper entered is known by its context.
    fn take_ending(&mut self, py: Python<'_>) -> Option<Open> {
        let own = self.by_call.get(&caller(py)).and_then(|ids| ids.values().next_back().copied());
        let by_context = || Covering::innermost_budget(py, |id| self.open.contains_key(id));
        let newest =
            || self.open.values().max_by_key(|it| it.number).map(|it| it.limit.covering.id());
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
