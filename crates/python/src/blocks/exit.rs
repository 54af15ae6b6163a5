//! What the end of a block does.

use std::cell::LazyCell;
use std::rc::Rc;

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use torcharena_torch::tensor::Facts;

use super::free_graphs::Cuts;
use super::locals::{self, Counted};
use super::out_of_memory;
use super::statement::Statement;
use crate::arenas::{Arena, BIRTHS, Policy, Record};
use crate::cpython::{address, is_in_call, operands_of_other_threads};
use crate::host::{self, Cause, host};
use crate::limits::refusal;
use crate::owners::{self, Handle, OwnedByHandles};
use crate::reach::{Graphs, Reach, search_all, training};
use crate::release::{self, Failures, Reason, may_be_known_elsewhere};

struct Exit<'a, 'py> {
    py: Python<'py>,
    arena: &'a Rc<Arena>,
    statement: &'a Statement,
    /// An exception is leaving the block, and its handler or a debugger may read the variables.
    spares_tensors: bool,
    failures: Failures,
}

/// Releases what the arena's options say. Finalizers run meanwhile, and may open arenas.
pub(super) fn release_members<'py>(
    py: Python<'py>,
    arena: &Rc<Arena>,
    statement: &Statement,
    error: Option<&Bound<'py, PyAny>>,
) -> Failures {
    let mut exit =
        Exit { py, arena, statement, spares_tensors: false, failures: Failures::default() };
    if let Some(error) = error {
        // Whoever pressed Ctrl-C may want to look at the variables, or save them.
        if error.is_instance_of::<PyKeyboardInterrupt>() {
            return exit.failures;
        }
        let failures = out_of_memory::failures(error);
        exit.spares_tensors = failures.is_empty() && arena.options.policy != Policy::All;
        for failure in failures.iter().filter(|it| out_of_memory::is_out_of_memory(it)) {
            drop(refusal::add_note(arena, failure));
        }
        if !failures.is_empty() && !arena.options.dry_run {
            out_of_memory::clear_failed_calls(error);
        }
    }
    if !arena.members.is_empty() {
        exit.run();
    }
    exit.failures
}

impl<'py> Exit<'_, 'py> {
    fn run(&mut self) {
        let options = &self.arena.options;
        if self.arena.has_adopted.get() {
            let owned = OwnedByHandles::find(self.py);
            let mut adopted = self.members(|record| record.is_adopted);
            adopted.retain(|object| !owned.includes(self.py, address(object)));
            self.force(&adopted, Cause::Adopt);
        }
        if options.policy == Policy::All {
            let handles = self.members(|record| record.is_handle);
            self.force(&handles, Cause::All);
        }
        self.release_locals();
        if options.policy == Policy::All {
            let outcome = self.release_all();
            self.failures.add(outcome);
        }
        if options.free_graphs && !options.dry_run {
            let mut survivors = self.members(|record| !record.is_handle);
            survivors.retain(|it| !release::may_be_in_a_graph(it));
            let cuts = Cuts::make(self.py, survivors, self.arena.first_node, &self.arena.site.line);
            // Locals that only the graph shared are the block's alone now.
            self.release_locals();
            self.failures.add(cuts.and_then(Cuts::mend));
        }
    }

    fn reason(&self, cause: Cause, variable: Option<Rc<str>>) -> Reason {
        Reason { cause, line: self.arena.site.line.clone(), variable }
    }

    /// Newest first.
    fn members(&self, wanted: impl Fn(&Record) -> bool) -> Vec<Bound<'py, PyAny>> {
        let births = BIRTHS.read(self.py);
        let found =
            births.members_of(self.arena).into_iter().filter_map(|it| births.find(self.py, it));
        found.filter(|(_, record)| wanted(record)).map(|(object, _)| object).collect()
    }

    fn release_locals(&mut self) {
        if self.arena.options.policy == Policy::None || self.arena.members.is_empty() {
            return;
        }
        let mut counted = locals::count(self.py, self.arena, &self.statement.endings(self.py));
        counted.retain(|local| self.may_release(&local.object));
        if self.arena.options.dry_run {
            return self.mark_locals(&counted);
        }
        until_none_goes(counted, |local| {
            let is_unshared =
                || host::native(&local.object).is_none_or(|it| it.facts().other_users() == 0);
            let goes = local.has_no_other_references(0)
                && is_unshared()
                && is_member(&local.object, self.arena);
            if goes {
                let outcome = match local.object.cast::<Handle>() {
                    Ok(handle) => handle.get().close_from_any_thread(self.py),
                    Err(_) => release::release_unshared(
                        &local.object,
                        self.reason(Cause::Locals, local.name.clone()),
                    ),
                };
                self.failures.add(outcome);
            }
            goes
        });
    }

    fn may_release(&self, local: &Bound<'py, PyAny>) -> bool {
        let is_spared = || match self.arena.options.policy {
            Policy::All => false,
            _ => self.spares_tensors || may_be_known_elsewhere(local),
        };
        local.is_instance_of::<Handle>() || !(release::may_be_in_a_graph(local) || is_spared())
    }

    fn mark_locals(&mut self, counted: &[Counted<'py>]) {
        // Views are newer than their bases, so they are seen first.
        let mut views_that_go = FxHashMap::<usize, usize>::default();
        let mut unneeded = Vec::new();
        for local in counted {
            let facts = host::facts(&local.object);
            let views = views_that_go.get(&address(&local.object)).copied().unwrap_or(0);
            if local.has_no_other_references(Facts::references_held_by(views))
                && facts.as_ref().is_none_or(|it| it.other_users() == views)
            {
                if let Some(base) = facts.and_then(|facts| facts.base?.facts().python_object()) {
                    *views_that_go.entry(base).or_default() += 1;
                }
                unneeded.push(local);
            }
        }
        for local in unneeded {
            self.mark_dry_run(&local.object, self.reason(Cause::Locals, local.name.clone()));
        }
    }

    fn mark_dry_run(&mut self, object: &Bound<'py, PyAny>, reason: Reason) {
        match object.cast::<Handle>() {
            Ok(handle) => handle.get().mark_dry_run(self.py, reason.line),
            Err(_) => self.failures.add(release::mark_dry_run(object, reason)),
        }
    }

    fn force(&mut self, objects: &[Bound<'py, PyAny>], cause: Cause) {
        let reason = self.reason(cause, None);
        if self.arena.options.dry_run {
            return objects.iter().for_each(|object| self.mark_dry_run(object, reason.clone()));
        }
        owners::close_all(objects, &mut self.failures);
        self.failures.add(release::force(self.py, objects, &reason));
    }

    fn release_all(&mut self) -> PyResult<()> {
        let py = self.py;
        if self.arena.members.is_empty() {
            return Ok(());
        }
        let owners = training::instances(py, &host(py).stateful)?;
        let mut spared = search_all(py, owners, Reach::Generous).tensors;
        let handed_on = self.arena.handed_on.borrow().clone();
        spared.extend(handed_on.into_iter().filter_map(|it| Some(BIRTHS.read(py).find(py, it)?.0)));
        // While a backward pass is running through the block's graph, nothing more is known to be
        // free.
        let Some(mut safe) = Graphs::default().needs(py, &spared, self.arena.first_node) else {
            return Ok(());
        };
        safe.extend(spared.iter().map(address));
        let owned = OwnedByHandles::find(py);

        // Held weakly, so that what only a released tensor held dies by itself.
        let mut members = BIRTHS.read(py).members_of(self.arena);
        members.retain(|&(address, _)| !safe.contains(&address) && !owned.includes(py, address));
        let arena = self.arena;
        // A running call shares its operands only until it returns.
        let operands = LazyCell::new(|| operands_of_other_threads(py).unwrap_or_default());
        let is_lent = |address| is_in_call(py, address) || operands.contains(&address);
        let if_free = |member: (usize, u64)| {
            let object = BIRTHS.read(py).find(py, member)?.0;
            let is_unshared =
                host::native(&object)?.facts().other_users() == 0 || is_lent(member.0);
            let is_pointed_to =
                release::may_back_an_array(&object) || release::may_be_in_a_graph(&object);
            (is_unshared && !is_pointed_to && is_member(&object, arena)).then_some(object)
        };
        // Freeing lets other threads move on, so all that can go now are marked first.
        self.force(&members.iter().copied().filter_map(if_free).collect::<Vec<_>>(), Cause::All);
        until_none_goes(members, |&member| {
            if_free(member).map(|object| self.force(&[object], Cause::All)).is_some()
        });
        Ok(())
    }
}

fn is_member(object: &Bound<'_, PyAny>, arena: &Rc<Arena>) -> bool {
    BIRTHS.read(object.py()).get(address(object)).is_some_and(|record| record.belongs_to(arena))
}

/// Releasing a view frees its base, and a result its inputs, so this repeats. It reverses the list
/// between rounds, so that dependency chains clear in either order.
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
