//! Gathers the history for a report, in the arena that will make it and in all inside that.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use torcharena_core::budget::{Account, Device};
use torcharena_core::leaks::{Line, Timeline};
use torcharena_core::os::signals::DeferredSignals;
use torcharena_core::os::wakeup;
use torcharena_core::scope::Stats;

use super::options::{Options, Purpose};
use crate::cpython;
use crate::host::callbacks;

/// The totals of all passes at one line: a row of the report's arena tree.
#[derive(Clone)]
pub struct Row {
    pub line: Line,
    pub parent: Option<Line>,
    pub name: Option<Rc<str>>,
    pub passes: u64,
    pub totals: Stats,
}

pub struct Recorder {
    account: Account,
    /// That of the report around this one, which hears of everything too.
    outer: Option<Rc<Recorder>>,
    pub stacks: bool,
    timeline: RefCell<Timeline>,
    rows: RefCell<FxHashMap<Line, Row>>,
    /// What the arenas that have ended moved out.
    spilled: RefCell<BTreeMap<Device, usize>>,
    /// The live tensors and bytes at which the next census is due.
    next_census: Cell<(usize, usize)>,
}

impl Recorder {
    /// An arena that makes no report shares `outer`.
    #[inline]
    pub fn for_arena(
        options: &Options,
        account: &Account,
        outer: Option<Rc<Self>>,
    ) -> Option<Rc<Self>> {
        let first_census = match options.purpose {
            Purpose::WholeProgram => 0,
            Purpose::LeakCheck => usize::MAX,
            Purpose::Ordinary if options.profile => usize::MAX,
            Purpose::Ordinary | Purpose::Unscoped => return outer,
        };
        Some(Rc::new(Self {
            account: account.clone(),
            stacks: options.stacks || outer.as_ref().is_some_and(|it| it.stacks),
            outer,
            timeline: RefCell::new(Timeline::start()),
            rows: RefCell::default(),
            spilled: RefCell::default(),
            next_census: Cell::new((first_census, first_census)),
        }))
    }

    /// Adds a point to the timeline, and says whether a census is due.
    #[cold]
    pub fn sample(&self, tensors: usize) -> bool {
        self.and_outer().filter(|recorder| recorder.sample_one(tensors)).count() > 0
    }

    fn and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |recorder| recorder.outer.as_deref())
    }

    fn sample_one(&self, tensors: usize) -> bool {
        let bytes = self.account.live();
        self.timeline.borrow_mut().record(bytes);
        // Geometric steps: a run that grows for ever takes only a logarithm of censuses.
        let (next_tensors, next_bytes) = self.next_census.get();
        let is_due = tensors >= next_tensors || bytes >= next_bytes;
        if is_due {
            self.next_census.set((tensors + tensors / 2 + 64, bytes + bytes / 2 + (16 << 20)));
        }
        is_due && next_tensors > 0
    }

    /// Adds one pass to the arena tree of the report that is being gathered.
    pub fn add(&self, pass: Row) {
        self.and_outer().for_each(|recorder| recorder.add_one(pass.clone()));
    }

    fn add_one(&self, pass: Row) {
        let mut rows = self.rows.borrow_mut();
        let Some(row) = rows.get_mut(&pass.line) else {
            return drop(rows.insert(pass.line.clone(), pass));
        };
        row.passes += pass.passes;
        row.totals.born += pass.totals.born;
        row.totals.released += pass.totals.released;
        row.totals.kept += pass.totals.kept;
        row.totals.escaped += pass.totals.escaped;
        row.totals.peak_bytes = row.totals.peak_bytes.max(pass.totals.peak_bytes);
    }

    pub fn add_spilled(&self, moved: impl Iterator<Item = (Device, usize)>) {
        for (device, bytes) in moved {
            for recorder in self.and_outer() {
                *recorder.spilled.borrow_mut().entry(device).or_default() += bytes;
            }
        }
    }

    pub fn spilled(&self) -> BTreeMap<Device, usize> {
        self.spilled.borrow().clone()
    }

    /// Seconds and bytes.
    pub fn timeline(&self) -> Vec<(f64, usize)> {
        self.timeline.borrow().until_now(self.account.live())
    }

    pub fn rows(&self) -> Vec<Row> {
        self.rows.borrow().values().cloned().collect()
    }
}

static IS_CENSUS_WANTED: AtomicBool = AtomicBool::new(false);

/// A hook is no place for a census, so it is left for the main thread's next instruction. If
/// another thread asks, the main one may be asleep, and the reporter's thread is woken instead.
#[cold]
pub fn request_census() {
    if wakeup::is_main_thread() {
        cpython::run_soon(|py| undisturbed(|| callbacks(py).census_is_due(py)));
    } else {
        IS_CENSUS_WANTED.store(true, Relaxed);
        wakeup::send();
    }
}

pub fn take_census_request() -> bool {
    IS_CENSUS_WANTED.swap(false, Relaxed)
}

/// Runs our own Python code where the program's signal handlers cannot break into it.
pub fn undisturbed<R>(work: impl FnOnce() -> R) -> R {
    let _signals = wakeup::is_main_thread().then(DeferredSignals::new);
    work()
}
