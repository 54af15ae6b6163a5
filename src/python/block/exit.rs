//! What the end of a block does.

use std::rc::Rc;

use pyo3::exceptions::{PyKeyboardInterrupt, PyMemoryError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::{PyFrame, PyTraceback};
use rustc_hash::FxHashMap;

use crate::python::block::free_graphs::Cuts;
use crate::python::block::locals::{self, Counted};
use crate::python::block::statement::Statement;
use crate::python::cpython::Frame;
use crate::python::cpython::gil::address;
use crate::python::host::{self, OutOfMemoryError, host};
use crate::python::owned::handle::{self, Handle};
use crate::python::reach::saved::Graphs;
use crate::python::reach::search::{Reach, search_all};
use crate::python::reach::training;
use crate::python::release::failures::Failures;
use crate::python::release::in_use::{self, Patience};
use crate::python::release::tombstone::{self, Cause};
use crate::python::tracking::arena::{Arena, Policy};
use crate::python::tracking::births::{BIRTHS, Escape, Record};

struct Exit<'a, 'py> {
    py: Python<'py>,
    arena: &'a Rc<Arena>,
    statement: &'a Statement,
    failures: Failures,
}

/// Releases what the arena's options say. Finalizers run meanwhile, and may open arenas.
pub(crate) fn release_members<'py>(
    py: Python<'py>,
    arena: &Rc<Arena>,
    statement: &Statement,
    error: Option<&Bound<'py, PyAny>>,
) -> Failures {
    let mut exit = Exit { py, arena, statement, failures: Failures::default() };
    if let Some(error) = error {
        // Whoever pressed Ctrl-C may want to look at the variables, or save them.
        if error.is_instance_of::<PyKeyboardInterrupt>() {
            return exit.failures;
        }
        if !arena.options.dry_run && is_out_of_memory(error) {
            clear_finished_frames(error);
        }
    }
    if !arena.members.borrow().is_empty() {
        exit.run();
    }
    exit.failures
}

/// Hands what is left to the enclosing arena.
pub(crate) fn let_escape(py: Python<'_>, arena: &Rc<Arena>) {
    let mut births = BIRTHS.write(py);
    while let Some(member) = { arena.members.borrow().last().copied() } {
        let foreign_bytes = births.object(py, member).map_or(0, |object| foreign_bytes(&object));
        births.escape(arena, member, Escape { on_purpose: false, foreign_bytes });
    }
    arena.members.take();
}

/// The size of a storage that the pool does not count, if this tensor alone holds it.
pub(crate) fn foreign_bytes(object: &Bound<'_, PyAny>) -> usize {
    let Some(facts) = host::native(object).map(|tensor| tensor.facts()) else { return 0 };
    if facts.storage_users == 1 && !facts.is_pooled() { facts.storage_bytes } else { 0 }
}

impl<'py> Exit<'_, 'py> {
    fn run(&mut self) {
        let options = &self.arena.options;
        if self.arena.has_adopted.get() {
            let claimed = handle::claims(self.py);
            let mut adopted = self.members(|record| record.is_adopted);
            adopted.retain(|object| !claimed.contains(&address(object)));
            self.force(&adopted, "adopt");
        }
        if options.policy == Policy::All {
            let handles = self.members(|record| record.is_handle);
            self.force(&handles, "all");
        }
        self.release_locals();
        if options.policy == Policy::All {
            let outcome = self.release_all();
            self.failures.add(outcome);
        }
        if options.free_graphs && !options.dry_run {
            let survivors = self.members(|record| !record.is_handle);
            let cuts = Cuts::make(survivors, self.arena.first_node, self.arena.site.line);
            // Locals that only the graph shared are the block's alone now.
            self.release_locals();
            self.failures.add(cuts.mend());
        }
    }

    fn cause(&self, by: &'static str, variable: &'static str) -> Cause {
        Cause { by, line: self.arena.site.line, variable }
    }

    /// Newest first.
    fn members(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Bound<'py, PyAny>> {
        let births = BIRTHS.read(self.py);
        let found =
            births.members_of(self.arena).into_iter().filter_map(|it| births.find(self.py, it));
        found.filter(|(_, record)| wanted(record)).map(|(object, _)| object).collect()
    }

    fn is_member(&self, object: &Bound<'_, PyAny>) -> bool {
        BIRTHS
            .read(self.py)
            .get(address(object))
            .is_some_and(|record| record.belongs_to(self.arena))
    }

    fn release_locals(&mut self) {
        if self.arena.options.policy == Policy::None || self.arena.members.borrow().is_empty() {
            return;
        }
        let counted = locals::count(self.py, self.arena, &self.statement.endings(self.py));
        if self.arena.options.dry_run {
            return self.rehearse_locals(&counted);
        }
        until_none_goes(counted, |local| {
            let is_unshared = || host::native(&local.object).is_none_or(|it| it.facts().users == 1);
            let goes = local.is_the_blocks(0) && is_unshared() && self.is_member(&local.object);
            if goes {
                let outcome = match local.object.cast::<Handle>() {
                    Ok(handle) => handle.get().close_from_anywhere(self.py),
                    Err(_) => {
                        tombstone::release_private(&local.object, self.cause("locals", local.name))
                    }
                };
                self.failures.add(outcome);
            }
            goes
        });
    }

    fn rehearse_locals(&mut self, counted: &[Counted<'py>]) {
        // Views are newer than their bases, so they are seen first.
        let mut views_that_go = FxHashMap::<usize, usize>::default();
        let mut doomed = Vec::new();
        for local in counted {
            let facts = host::native(&local.object).map(|tensor| tensor.facts());
            let views = views_that_go.get(&address(&local.object)).copied().unwrap_or(0);
            // All native users together hold one reference to the Python object.
            if local.is_the_blocks(views.min(1))
                && facts.as_ref().is_none_or(|it| it.users == 1 + views)
            {
                if let Some(base) = facts.and_then(|facts| facts.base) {
                    *views_that_go.entry(base.facts().python_object).or_default() += 1;
                }
                doomed.push(local);
            }
        }
        for local in doomed {
            self.rehearse(&local.object, self.cause("locals", local.name));
        }
    }

    fn rehearse(&mut self, object: &Bound<'py, PyAny>, cause: Cause) {
        match object.cast::<Handle>() {
            Ok(handle) => handle.get().rehearse_close(cause.line),
            Err(_) => self.failures.add(tombstone::rehearse(object, cause)),
        }
    }

    fn force(&mut self, objects: &[Bound<'py, PyAny>], by: &'static str) {
        let cause = self.cause(by, "");
        if self.arena.options.dry_run {
            return objects.iter().for_each(|object| self.rehearse(object, cause));
        }
        let handles: Vec<_> = objects.iter().filter_map(|it| it.cast().ok().cloned()).collect();
        handle::close_all(&handles, &mut self.failures);
        self.failures.add(tombstone::force(self.py, objects, cause, Patience::Routine));
    }

    fn release_all(&mut self) -> PyResult<()> {
        let py = self.py;
        if self.arena.members.borrow().is_empty() {
            return Ok(());
        }
        let owners = training::instances(py, &host(py).stateful)?;
        let mut spared = search_all(py, owners, Reach::Generous).tensors;
        let handed_on = self.arena.handed_on.borrow().clone();
        spared.extend(handed_on.into_iter().filter_map(|it| Some(BIRTHS.read(py).find(py, it)?.0)));
        let mut safe = Graphs::new(py)?.needs(&spared);
        safe.extend(spared.iter().map(address).chain(handle::claims(py)));

        // Held weakly, so that what only a released tensor held dies by itself.
        let mut members = BIRTHS.read(py).members_of(self.arena);
        members.retain(|(address, _)| !safe.contains(address));
        let arena = self.arena;
        // A running call shares its operands only until it returns.
        let lent = in_use::running_operands(py);
        let if_free = |member: (usize, u64)| {
            let births = BIRTHS.read(py);
            let (object, record) = births.find(py, member)?;
            let is_unshared = host::native(&object)?.facts().users == 1 || lent.contains(&member.0);
            (is_unshared && !tombstone::may_back_an_array(&object) && record.belongs_to(arena))
                .then_some(object)
        };
        // Each forcing looks at the other threads, so all that can go at once do.
        self.force(&members.iter().copied().filter_map(if_free).collect::<Vec<_>>(), "all");
        until_none_goes(members, |&member| {
            if_free(member).map(|object| self.force(&[object], "all")).is_some()
        });
        Ok(())
    }
}

/// Releasing a view frees its base, and a result its inputs, so this repeats. Turning round each
/// time lets a chain go in one pass whichever way it runs.
fn until_none_goes<T>(mut items: Vec<T>, mut goes: impl FnMut(&T) -> bool) {
    loop {
        let before = items.len();
        items.retain(|item| !goes(item));
        if items.is_empty() || items.len() == before {
            return;
        }
        items.reverse();
    }
}

fn is_out_of_memory(error: &Bound<'_, PyAny>) -> bool {
    let is_from_stock_allocator = || {
        error.is_exact_instance_of::<PyRuntimeError>()
            && error
                .str()
                .is_ok_and(|text| text.to_string_lossy().contains("can't allocate memory"))
    };
    error.is_instance_of::<OutOfMemoryError>()
        || error.is_instance_of::<PyMemoryError>()
        || is_from_stock_allocator()
}

/// The traceback would otherwise hold every activation through a retry inside `except`.
fn clear_finished_frames(error: &Bound<'_, PyAny>) {
    let as_traceback =
        |object: PyResult<_>| Bound::<PyAny>::cast_into::<PyTraceback>(object.ok()?).ok();
    let first = as_traceback(error.getattr("__traceback__"));
    for entry in std::iter::successors(first, |entry| as_traceback(entry.getattr("tb_next"))) {
        let frame = entry.getattr("tb_frame").ok().and_then(|it| it.cast_into::<PyFrame>().ok());
        if let Some(frame) = frame.filter(|frame| Frame::of(frame).has_finished()) {
            drop(frame.call_method0("clear"));
        }
    }
}
