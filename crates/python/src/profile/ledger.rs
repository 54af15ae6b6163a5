//! Hears of an arena's blocks, on any thread and without the GIL, and keeps a table for each
//! device.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rustc_hash::FxHashMap;
use torcharena_core::budget::{AccountId, Cache, Device, Limits, Observer, OverLimit};
use torcharena_core::leaks::Line;
use torcharena_core::os::gauges;
use torcharena_core::os::generation::Generation;
use torcharena_core::pager;
use torcharena_core::profile::{
    BlockId, ModuleName, Place, Role, Source, Sum, Table, Tracks, Traits,
};
use torcharena_core::thresholds::{
    ALWAYS_NOTED_BLOCK, MOST_MODULE_CHANGES, MOST_PROFILED_THREADS, MOST_UNREAD_REFUSALS,
    SMALLEST_NOTED_BLOCK, SMALLEST_NOTED_SHARE,
};
use torcharena_torch::autograd_state::{self, AutogradState};
use torcharena_torch::card;
use torcharena_torch::tensor::Facts;

use super::state::HAS_RUN_BACKWARD;
use super::whereabouts;
use crate::cpython::Located;

/// What a ledger is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Coverage {
    Limit,
    Profile,
    WholeProgram,
}

pub struct Ledger {
    account: AccountId,
    trusted_file: Box<str>,
    /// `None` for one that serves only a limit.
    profile_start: Option<Instant>,
    smallest_block: usize,
    /// It is that of `torcharena run`, and so raises the process's gauge.
    is_whole_program: bool,
    generation: Generation,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tables: Vec<(Device, Table)>,
    /// Only for a profile.
    caches: FxHashMap<Device, FullestCache>,
    /// For each thread, the numbers of the autograd nodes at which the running module changed.
    modules_of_nodes: FxHashMap<u64, VecDeque<(u64, Option<ModuleName>)>>,
    module_in_backward: Option<ModuleName>,
    /// The line of each thread's last backward pass, latest first.
    backward_lines: Vec<(u64, Place)>,
}

/// Torch's cache on one GPU.
#[derive(Default)]
struct FullestCache {
    most_reserved: usize,
    /// When its size and its use together were highest. Its size alone may peak while it is idle.
    weight: usize,
    parts: Cache,
}

/// What a ledger held at one moment.
#[derive(Clone, Default)]
pub struct Contents {
    pub rows: Vec<(Source, Sum)>,
    /// Smaller blocks are not in the rows.
    pub smallest_block: usize,
}

/// By the time that its error is read, unwinding has freed the workspaces behind a refusal.
static REFUSALS: Mutex<VecDeque<(OverLimit, Contents)>> = Mutex::new(VecDeque::new());

/// The latest refusal by this account, with what its ledger held then.
pub fn ledger_at_refusal(account: AccountId, device: Device) -> Option<(OverLimit, Contents)> {
    // Never waited for, since `fork` may have left it locked.
    let refusals = REFUSALS.try_lock().ok()?;
    refusals.iter().rfind(|(over, _)| (over.account, over.device) == (account, device)).cloned()
}

impl Ledger {
    pub(super) fn new(
        coverage: Coverage,
        limits: &Limits,
        line: &Line,
        account: AccountId,
    ) -> Self {
        let is_profile = coverage != Coverage::Limit;
        let for_limit = || match limits.least() {
            usize::MAX => ALWAYS_NOTED_BLOCK,
            least => (least / SMALLEST_NOTED_SHARE).max(SMALLEST_NOTED_BLOCK),
        };
        Self {
            account,
            trusted_file: (*line.file).into(),
            profile_start: is_profile.then(Instant::now),
            smallest_block: if is_profile { 0 } else { for_limit() },
            is_whole_program: coverage == Coverage::WholeProgram,
            generation: Generation::current(),
            state: Mutex::default(),
        }
    }

    /// `None` if the device has had no block.
    pub fn read<R>(&self, device: Device, read: impl FnOnce(&Table) -> R) -> Option<R> {
        self.lock()?.tables.iter().find(|it| it.0 == device).map(|it| read(&it.1))
    }

    /// Its parts add up to the most that torch has had.
    pub fn largest_cache(&self, device: Device) -> Option<Cache> {
        let &FullestCache { most_reserved, parts, .. } = self.lock()?.caches.get(&device)?;
        let idle = parts.idle + most_reserved.saturating_sub(parts.reserved());
        Some(Cache { idle, ..parts })
    }

    fn note_cache(&self, device: Device) -> Option<()> {
        let level = Some(card::last_level()).filter(|level| level.reserved > 0)?;
        let (weight, mut state) = (level.reserved + level.in_use, self.lock()?);
        let fullest = state.caches.entry(device).or_default();
        fullest.most_reserved = fullest.most_reserved.max(level.reserved);
        (weight > fullest.weight).then(|| fullest.weight = weight)?;
        // A free takes our lock inside torch's.
        drop(state);
        let parts = card::cache(device)?;
        self.lock()?.caches.get_mut(&device).filter(|it| it.weight == weight)?.parts = parts;
        Some(())
    }

    pub fn contents(&self, device: Device) -> Contents {
        let copy = |table: &Table| table.live().map(|it| (it.0.clone(), it.1)).collect();
        let rows = self.read(device, copy).unwrap_or_default();
        Contents { rows, smallest_block: self.smallest_block }
    }

    /// Does nothing unless the tensor's storage is in this ledger.
    pub(super) fn label(
        &self,
        tensor: &Facts,
        role: Role,
        module: Option<&ModuleName>,
        is_for_backward: bool,
    ) {
        let note = tensor.with_charge(|charge| charge.note_of(self)).flatten();
        if let Some((note, device)) = note.zip(tensor.device())
            && let Some(table) = self.lock().as_mut().and_then(|state| state.table(device))
        {
            table.label(note as BlockId, role, module);
            table.change_traits(note as BlockId, |traits| {
                traits.is_for_backward |= is_for_backward;
                traits.is_float32 = tensor.is_float32();
                traits.is_one_sample |= matches!(tensor.shape(), Some([1, _, ..]));
            });
        }
    }

    /// Autograd's own threads have no frames, so their blocks get the line that starts the pass.
    pub fn note_backward(&self) {
        HAS_RUN_BACKWARD.store(true, Relaxed);
        let located = whereabouts::locate(&self.trusted_file);
        let autograd = AutogradState::now();
        // A pass inside a pass, as checkpointing starts, is still the outer one's.
        if let Some(mut state) = self.lock().filter(|_| !autograd.is_in_backward) {
            state.tables.iter_mut().for_each(|(_, table)| table.note_backward());
            let Some(Located { place, .. }) = located else { return };
            state.backward_lines.retain(|it| it.0 != autograd.thread);
            state.backward_lines.truncate(MOST_PROFILED_THREADS);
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

    /// Gives `work` the device's table, and what is known of a block that this thread wants now.
    fn with_request<R>(
        &self,
        device: Device,
        work: impl FnOnce(&mut Table, Source, Traits) -> R,
    ) -> Option<R> {
        let (autograd, is_profile) = (AutogradState::now(), self.profile_start.is_some());
        let (mut source, traits) = whereabouts::source(&self.trusted_file, autograd, is_profile);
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
        Some(work(state.table(device)?, source, traits))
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
        if device != Device::CPU && self.profile_start.is_some() {
            self.note_cache(device);
        }
        self.with_request(device, |table, source, traits| {
            let id = table.add(source, bytes);
            table.change_traits(id, |own| *own = traits);
            if self.is_whole_program && device == Device::CPU {
                // Under a memory limit, the rest may be on disk.
                let resident = if pager::is_limited() { bytes } else { table.live_bytes() };
                gauges::own().inspect(|gauges| gauges.tensors.raise_to(resident));
            }
            id as u64
        })
    }

    fn refused(&self, device: Device, bytes: usize) {
        self.with_request(device, |table, source, traits| {
            table.note_refusal(source, bytes, traits)
        });
    }

    fn refunded(&self, note: u64, device: Device, _bytes: usize) {
        let Some(mut state) = self.lock() else { return };
        let (Some(table), id) = (state.table(device), note as BlockId) else { return };
        if autograd_state::is_for_spilling() {
            table.label(id, Role::Activation, None);
        } else if autograd_state::is_in_backward() {
            table.change_traits(id, |traits| traits.has_died_in_backward = true);
            // Only the graph held it. This finds what hooks packed, and what C++ operators saved.
            if table.source_of(id).is_some_and(|source| source.role == Role::Other) {
                table.label(id, Role::Activation, None);
            }
        }
        table.remove(id);
    }

    fn moved_out(&self, note: u64, _bytes: usize) {
        if let Some(table) = self.lock().as_mut().and_then(|state| state.table(Device::CPU)) {
            table.move_out(note as BlockId);
        }
    }

    fn moved_in(&self, note: u64, _bytes: usize) {
        if let Some(table) = self.lock().as_mut().and_then(|state| state.table(Device::CPU)) {
            table.move_in(note as BlockId);
        }
    }

    fn explain(&self, over: &OverLimit) -> Option<String> {
        if over.account == self.account {
            let contents = self.contents(over.device);
            let mut refusals = REFUSALS.try_lock().ok()?;
            if refusals.len() == MOST_UNREAD_REFUSALS {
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
        if self.modules_of_nodes.len() > MOST_PROFILED_THREADS {
            self.modules_of_nodes.clear();
        }
        let changes = self.modules_of_nodes.entry(now.thread).or_default();
        if changes.back().is_none_or(|last| last.0 < now.sequence && last.1 != *running) {
            if changes.len() == MOST_MODULE_CHANGES {
                changes.pop_front();
            }
            changes.push_back((now.sequence, running.clone()));
        }
    }
}
