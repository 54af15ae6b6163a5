//! The state of one arena. It lives on the heap, because any thread may be the one to close it.

use std::cell::{Cell, RefCell};
use std::iter;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::budget::{Budget, Pass, Residue};
use crate::leaks::{Growth, Line, Timeline};
use crate::python::cpython::Call;
use crate::python::host::LineTuple;
use crate::scope::{Ledger, Stats};
use crate::sys::graph;

/// Counts forks, in the child. What an earlier generation opened is not this process's to close.
pub(crate) static GENERATION: AtomicU64 = AtomicU64::new(0);

#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) enum Policy {
    #[default]
    Locals,
    All,
    None,
}

#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) enum Purpose {
    #[default]
    Ordinary,
    /// `unscoped()`: hides the arenas around it.
    Hide,
    /// `leak_check()`.
    Check,
    /// `torcharena run`: current on every thread that has no other.
    Observe,
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) name: Option<Rc<str>>,
    pub(crate) limit: Option<usize>,
    pub(crate) policy: Policy,
    pub(crate) free_graphs: bool,
    pub(crate) dry_run: bool,
    pub(crate) purpose: Purpose,
    pub(crate) stacks: bool,
    /// A decorated function's line, which stands in for that of a `with`.
    pub(crate) line: Option<&'static Line>,
    /// For a callback that hears of no exception: the loop's frame, outside which the arena is idle.
    pub(crate) tied_to: Option<Call>,
}

/// How an arena is tied to the call stack.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Anchor {
    /// By a `with` in a frame that stays on the stack until the arena closes.
    Running(Call),
    /// By a frame that may leave the stack, as a generator does. Meanwhile the arena is not current.
    Resumable(Call),
    /// By nothing: callbacks open and close it.
    Floating,
}

type CountsByLine = FxHashMap<Option<LineTuple>, usize>;

/// What all the arenas of one source line share.
pub(crate) struct Site {
    pub(crate) line: &'static Line,
    pub(crate) residue: Residue,
    pub(crate) passes: Cell<u64>,
    /// Python objects that have outlived their pass, and their bytes outside the pool.
    pub(crate) survivors: Cell<usize>,
    pub(crate) foreign_bytes: Cell<usize>,
    pub(crate) growth: RefCell<Growth>,
    /// The pass of the last census, and how many survivors it found from each line.
    pub(crate) last_census: Cell<Option<(u64, CountsByLine)>>,
    pub(crate) has_warned: Cell<bool>,
}

/// One line of the arena tree in a report.
pub(crate) struct Row {
    pub(crate) line: &'static Line,
    pub(crate) parent: Option<&'static Line>,
    pub(crate) name: Option<Rc<str>>,
    pub(crate) passes: u64,
    pub(crate) totals: Stats,
}

/// Gathers the history for a report, in an arena that will make one and in all below it.
pub(crate) struct Recorder {
    pub(crate) budget: std::sync::Arc<crate::budget::Account>,
    pub(crate) stacks: bool,
    pub(crate) timeline: RefCell<Timeline>,
    pub(crate) rows: RefCell<FxHashMap<usize, Row>>,
    /// The live tensors and bytes at which an observer next takes a census.
    pub(crate) next_census: Cell<(usize, usize)>,
}

pub(crate) struct Arena {
    pub(crate) options: Options,
    pub(crate) ledger: Ledger,
    pub(crate) parent: Option<Rc<Arena>>,
    pub(crate) site: &'static Site,
    pub(crate) pass: u64,
    pub(crate) anchor: Anchor,
    /// Identifies the thread that entered it.
    pub(crate) lane: usize,
    pub(crate) recorder: Option<Rc<Recorder>>,
    /// The first autograd node that the block can have made.
    pub(crate) first_node: u64,
    /// The addresses of its live tensors and handles, held weakly.
    pub(crate) members: RefCell<Vec<usize>>,
    /// What `keep` and `escape` took out of it, by address and serial, where its end needs to know.
    pub(crate) handed_on: RefCell<Vec<(usize, u64)>>,
    pub(crate) has_adopted: Cell<bool>,
    /// Read without the GIL.
    open: AtomicBool,
    generation: u64,
}

impl Arena {
    pub(crate) fn open(
        options: Options,
        parent: Option<Rc<Self>>,
        site: &'static Site,
        anchor: Anchor,
        lane: usize,
    ) -> Self {
        let pass = site.passes.get();
        site.passes.set(pass + u64::from(options.purpose != Purpose::Hide));
        let budget = Budget::open(
            parent.as_ref().map(|parent| &parent.ledger.budget),
            options.limit.filter(|_| !options.dry_run),
            Some(Pass { residue: &site.residue, number: pass }),
        );
        let recorder = match options.purpose {
            Purpose::Check | Purpose::Observe => Some(Rc::new(Recorder {
                budget: budget.account().clone(),
                stacks: options.stacks,
                timeline: RefCell::new(Timeline::start()),
                rows: RefCell::default(),
                next_census: Cell::new(match options.purpose {
                    Purpose::Observe => (0, 0),
                    _ => (usize::MAX, usize::MAX),
                }),
            })),
            _ => parent.as_ref().and_then(|parent| parent.recorder.clone()),
        };
        Self {
            first_node: if options.free_graphs { graph::next_sequence() } else { 0 },
            ledger: Ledger::new(budget),
            members: RefCell::default(),
            handed_on: RefCell::default(),
            has_adopted: Cell::new(false),
            open: AtomicBool::new(true),
            generation: GENERATION.load(Relaxed),
            options,
            parent,
            site,
            pass,
            anchor,
            lane,
            recorder,
        }
    }

    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.open.load(Relaxed) && !self.is_inherited()
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Relaxed)
    }

    pub(crate) fn mark_closed(&self) {
        self.open.store(false, Relaxed);
    }

    /// This arena, then its ancestors.
    pub(crate) fn lineage(self: &Rc<Self>) -> impl Iterator<Item = &Rc<Self>> {
        iter::successors(Some(self), |arena| arena.parent.as_ref())
    }

    /// Where escaping tensors go. The parent may have closed first.
    pub(crate) fn heir(self: &Rc<Self>) -> Option<&Rc<Self>> {
        self.lineage().skip(1).find(|arena| arena.is_open())
    }

    pub(crate) fn may_have_survivors(&self) -> bool {
        let has_objects = !self.members.borrow().is_empty() || !self.handed_on.borrow().is_empty();
        has_objects || self.ledger.budget.account().meter.live() > 0
    }

    pub(crate) fn describe(&self) -> String {
        match &self.options.name {
            Some(name) => format!("The arena {name:?} at {}", self.site.line),
            None => format!("The arena at {}", self.site.line),
        }
    }

    /// Adds this pass to the arena tree of the report in the making.
    pub(crate) fn record_pass(&self) {
        let Some(recorder) = &self.recorder else { return };
        let (line, stats) = (self.site.line, self.ledger.stats());
        let mut rows = recorder.rows.borrow_mut();
        let row = rows.entry(line.id).or_insert_with(|| Row {
            line,
            parent: self.parent.as_ref().map(|parent| parent.site.line),
            name: self.options.name.clone(),
            passes: 0,
            totals: Stats::default(),
        });
        row.passes += 1;
        row.totals.born += stats.born;
        row.totals.released += stats.released;
        row.totals.kept += stats.kept;
        row.totals.escaped += stats.escaped;
        row.totals.peak_bytes = row.totals.peak_bytes.max(stats.peak_bytes);
    }
}

/// Never shrinks, like the lines that index it.
pub(crate) struct Sites(Vec<Option<&'static Site>>);

impl Sites {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn at(&mut self, line: &'static Line) -> &'static Site {
        if self.0.len() <= line.id {
            self.0.resize(line.id + 1, None);
        }
        self.0[line.id].get_or_insert_with(|| {
            Box::leak(Box::new(Site {
                line,
                residue: Residue::default(),
                passes: Cell::new(0),
                survivors: Cell::new(0),
                foreign_bytes: Cell::new(0),
                growth: RefCell::default(),
                last_census: Cell::new(None),
                has_warned: Cell::new(false),
            }))
        })
    }
}
