//! Hears of an arena's blocks, on any thread and without the GIL, and keeps a table for each device.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::whereabouts;
use crate::budget::{AccountId, Device, Observer, OverLimit};
use crate::leaks::Line;
use crate::profile::{BlockId, ModuleName, Place, Role, Source, Sum, Table, Tracks};
use crate::python::tracking::generation::Generation;
use crate::python::tracking::options::Options;
use crate::sys::autograd_state::{self, AutogradState};
use crate::sys::tensor::Facts;

/// With only a limit, a block is noted if it is this share of it, so small operations cost nothing.
const SMALLEST_SHARE: usize = 1 << 14;
const SMALLEST_BLOCK: usize = 1 << 10;
/// Of forward passes, this many changes of module are remembered, for this many threads.
const MOST_CHANGES: usize = 1 << 15;
const MOST_THREADS: usize = 64;
const MOST_REFUSALS: usize = 16;

pub(crate) struct Ledger {
    account: AccountId,
    trusted_file: Box<str>,
    /// `None` for one that serves only a limit.
    profile_start: Option<Instant>,
    smallest_block: usize,
    generation: Generation,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tables: Vec<(Device, Table)>,
    /// For each thread, the numbers of the autograd nodes at which the running module changed.
    modules_of_nodes: FxHashMap<u64, VecDeque<(u64, Option<ModuleName>)>>,
    module_in_backward: Option<ModuleName>,
    /// The line of each thread's last backward pass, latest first.
    backward_lines: Vec<(u64, Place)>,
}

/// What a ledger held at one moment.
#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub(crate) rows: Vec<(Source, Sum)>,
    /// Smaller blocks are not in the rows.
    pub(crate) smallest_block: usize,
}

/// By the time that its error is read, unwinding has freed the workspaces behind a refusal.
static REFUSALS: Mutex<VecDeque<(OverLimit, Contents)>> = Mutex::new(VecDeque::new());

/// The latest refusal by this account, with what its ledger held then.
pub(crate) fn ledger_at_refusal(
    account: AccountId,
    device: Device,
) -> Option<(OverLimit, Contents)> {
    // Never waited for, since `fork` may have left it locked.
    let refusals = REFUSALS.try_lock().ok()?;
    refusals.iter().rfind(|(over, _)| (over.account, over.device) == (account, device)).cloned()
}

impl Ledger {
    pub(super) fn new(options: &Options, line: &Line, account: AccountId) -> Self {
        let for_limit = || (options.limit.by_device.least() / SMALLEST_SHARE).max(SMALLEST_BLOCK);
        Self {
            account,
            trusted_file: (*line.file).into(),
            profile_start: options.has_profile().then(Instant::now),
            smallest_block: if options.has_profile() { 0 } else { for_limit() },
            generation: Generation::current(),
            state: Mutex::default(),
        }
    }

    /// `None` if the device has had no block.
    pub(crate) fn read<R>(&self, device: Device, read: impl FnOnce(&Table) -> R) -> Option<R> {
        self.lock()?.tables.iter().find(|it| it.0 == device).map(|it| read(&it.1))
    }

    pub(crate) fn contents(&self, device: Device) -> Contents {
        let copy = |table: &Table| table.live().map(|it| (it.0.clone(), it.1)).collect();
        let rows = self.read(device, copy).unwrap_or_default();
        Contents { rows, smallest_block: self.smallest_block }
    }

    /// Does nothing unless the tensor's storage is in this ledger.
    pub(super) fn label(&self, tensor: &Facts, role: Role, module: Option<&ModuleName>) {
        let note = tensor.with_charge(|charge| charge.note_of(self)).flatten();
        if let Some((note, device)) = note.zip(tensor.device())
            && let Some(table) = self.lock().as_mut().and_then(|state| state.table(device))
        {
            table.label(note as BlockId, role, module);
        }
    }

    /// Autograd's own threads have no frames, so their blocks get the line that starts the pass.
    pub(crate) fn note_backward_line(&self) {
        let Some((place, _)) = whereabouts::place(&self.trusted_file) else { return };
        let autograd = AutogradState::now();
        // A pass inside a pass, as checkpointing starts, is still the outer one's.
        if let Some(mut state) = self.lock().filter(|_| !autograd.is_in_backward) {
            state.backward_lines.retain(|it| it.0 != autograd.thread);
            state.backward_lines.truncate(MOST_THREADS);
            state.backward_lines.insert(0, (autograd.thread, place));
        }
    }

    pub(super) fn empty(&self) {
        drop(self.lock().map(|mut state| std::mem::take(&mut *state)));
    }

    pub(super) fn stop(&self) {
        if let Some(mut state) = self.lock() {
            state.tables.iter_mut().for_each(|(_, table)| table.stop_tracks());
            state.modules_of_nodes = FxHashMap::default();
        }
    }

    /// `None` after a `fork`, which may have caught another thread holding the lock.
    fn lock(&self) -> Option<MutexGuard<'_, State>> {
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        (!self.generation.is_inherited()).then(lock)
    }
}

impl Observer for Ledger {
    fn smallest_block(&self) -> usize {
        self.smallest_block
    }

    fn charged(&self, device: Device, bytes: usize) -> Option<u64> {
        if bytes < self.smallest_block {
            return None;
        }
        let (autograd, is_profile) = (AutogradState::now(), self.profile_start.is_some());
        let mut source = whereabouts::source(&self.trusted_file, autograd, is_profile);
        let mut state = self.lock()?;
        if is_profile {
            source.module = state.module_for(autograd, source.module);
        }
        if autograd.is_in_backward && source.place.is_none() {
            source.place = state.line_of_backward(autograd.thread);
        }
        if state.table(device).is_none() {
            let tracks = self.profile_start.map(|it| Tracks::new(Box::new(move || it.elapsed())));
            state.tables.push((device, Table::new(tracks)));
        }
        Some(state.table(device)?.add(source, bytes) as u64)
    }

    fn refunded(&self, note: u64, device: Device, _bytes: usize) {
        let Some(mut state) = self.lock() else { return };
        let (Some(table), id) = (state.table(device), note as BlockId) else { return };
        // Only the graph held it. This finds what hooks packed, and what C++ operators saved.
        if table.role_of(id) == Some(Role::Other) && autograd_state::is_in_backward() {
            table.label(id, Role::Activation, None);
        }
        table.remove(id);
    }

    fn explain(&self, over: &OverLimit) -> Option<String> {
        if over.account == self.account {
            let contents = self.contents(over.device);
            let mut refusals = REFUSALS.try_lock().ok()?;
            if refusals.len() == MOST_REFUSALS {
                refusals.pop_front();
            }
            refusals.push_back((*over, contents));
        }
        None
    }
}

impl State {
    fn table(&mut self, device: Device) -> Option<&mut Table> {
        self.tables.iter_mut().find(|it| it.0 == device).map(|it| &mut it.1)
    }

    /// The thread that made a graph nearly always starts its backward pass too.
    fn line_of_backward(&self, forward_thread: u64) -> Option<Place> {
        let own = self.backward_lines.iter().find(|it| it.0 == forward_thread);
        own.or(self.backward_lines.first()).map(|it| it.1.clone())
    }

    /// In backward no module is running, so a block goes to the one that made the running node.
    fn module_for(
        &mut self,
        now: AutogradState,
        running: Option<ModuleName>,
    ) -> Option<ModuleName> {
        if !now.is_in_backward {
            self.note_module(now, &running);
        } else if running.is_none() {
            // The node that accumulates a gradient has the highest number, and follows the one that
            // computed it.
            if now.sequence != u64::MAX {
                let changes = self.modules_of_nodes.get(&now.thread);
                self.module_in_backward = changes.and_then(|changes| {
                    let later = changes.partition_point(|change| change.0 <= now.sequence);
                    changes.get(later.checked_sub(1)?)?.1.clone()
                });
            }
            return self.module_in_backward.clone();
        }
        running
    }

    fn note_module(&mut self, now: AutogradState, running: &Option<ModuleName>) {
        if !now.is_grad_enabled || now.sequence == u64::MAX {
            return;
        }
        if self.modules_of_nodes.len() > MOST_THREADS {
            self.modules_of_nodes.clear();
        }
        let changes = self.modules_of_nodes.entry(now.thread).or_default();
        if changes.back().is_none_or(|last| last.0 < now.sequence && last.1 != *running) {
            if changes.len() == MOST_CHANGES {
                changes.pop_front();
            }
            changes.push_back((now.sequence, running.clone()));
        }
    }
}
