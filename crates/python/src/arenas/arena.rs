//! The state of one arena. It lives on the heap, because any thread may be the one to close it.

use std::cell::{Cell, RefCell};
use std::iter;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use torcharena_core::budget::{Account, Budget, LimitedArena, Limits, Named, Pass};
use torcharena_core::leaks::Line;
use torcharena_core::os::generation::Generation;
use torcharena_core::scope::Ledger;
use torcharena_core::thresholds::MOST_LEDGERS;
use torcharena_torch::graph;

use super::members::Members;
use super::options::{Options, Policy, Purpose};
use super::recorder::{Recorder, Row};
use super::site::Site;
use super::spill::Spilling;
use crate::cpython::CallId;
use crate::profile::Attribution;

/// How an arena is tied to the call stack.
#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    /// By a `with` in a frame that stays on the stack until the arena closes.
    Running(CallId),
    /// By a frame that may leave the stack, as a generator does. Meanwhile the arena is not
    /// current.
    Resumable(CallId),
    /// By nothing: callbacks open and close it.
    Floating,
}

pub struct Arena {
    pub options: Options,
    pub ledger: Ledger,
    /// It, if it has a limit, and otherwise the innermost arena around it that has one.
    pub limited: Option<Arc<LimitedArena>>,
    /// How many of it and the arenas around it [watch](Options::watches).
    pub watching: usize,
    pub spilling: Option<Spilling>,
    parent: RefCell<Option<Rc<Arena>>>,
    pub site: Rc<Site>,
    /// How many arenas were opened at its site before it.
    pub pass: u64,
    pub attachment: Attachment,
    pub recorder: Option<Rc<Recorder>>,
    pub attribution: Option<Attribution>,
    /// The sequence number of the first autograd node that the block can have made.
    pub first_node: u64,
    pub members: Members<Self>,
    /// What `keep` and `escape` took out of it, by address and serial, where its end needs to know.
    pub handed_on: RefCell<Vec<(usize, u64)>>,
    /// Whether it, or an arena around it, needs `handed_on`.
    pub notes_handed_on: bool,
    pub has_adopted: Cell<bool>,
    /// Read without the GIL.
    is_open: AtomicBool,
    generation: Generation,
}

impl Arena {
    #[inline]
    pub fn new(
        py: Python<'_>,
        options: Options,
        parent: Option<Rc<Self>>,
        line: &Line,
        attachment: Attachment,
        open_account: impl FnOnce(&Limits, Pass) -> (Budget, Option<Arc<LimitedArena>>),
    ) -> Self {
        let site = Site::at(py, options.line.as_ref().unwrap_or(line));
        let pass = site.passes.get();
        site.passes.set(pass + u64::from(options.purpose != Purpose::Unscoped));
        let no_limits = Limits::default();
        let (mut budget, mut limited) = open_account(
            if options.dry_run { &no_limits } else { &options.limit },
            Pass { leftover: site.leftover, number: pass },
        );
        let spill = options.spill.as_ref().filter(|_| !options.dry_run);
        let spilling = spill.map(|it| it.start(&mut budget, &options.limit, &site));
        let has_ledger = options.needs_attribution()
            && (options.has_profile() || budget.account().observer_count() < MOST_LEDGERS);
        let attribution = has_ledger.then(|| {
            Attribution::open(py, options.coverage(), &options.limit, &site.line, &mut budget)
        });
        if options.covers_other_work() {
            let (account, description) = (budget.account().clone(), options.describe(&site.line));
            let named = Arc::new(Named { account, description });
            limited = Some(LimitedArena::open(named, limited.as_ref()));
        }
        let outer_recorder = parent.as_ref().and_then(|parent| parent.recorder.clone());
        let reads_graphs = options.free_graphs || options.policy == Policy::All;
        Self {
            recorder: Recorder::for_arena(&options, budget.account(), outer_recorder),
            attribution,
            attachment,
            first_node: if reads_graphs { graph::next_sequence() } else { 0 },
            ledger: Ledger::new(budget),
            limited,
            watching: usize::from(options.watches()) + parent.as_ref().map_or(0, |it| it.watching),
            spilling,
            members: Members::new(),
            handed_on: RefCell::default(),
            notes_handed_on: options.needs_handed_on()
                || parent.as_ref().is_some_and(|it| it.notes_handed_on),
            has_adopted: Cell::new(false),
            is_open: AtomicBool::new(true),
            generation: Generation::current(),
            options,
            parent: RefCell::new(parent),
            site,
            pass,
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed) && !self.is_inherited()
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub fn mark_closed(&self) {
        self.is_open.store(false, Relaxed);
    }

    #[inline]
    pub fn account(&self) -> &Account {
        self.ledger.budget.account()
    }

    /// The innermost arena with a limit that is open, from this one outwards.
    #[inline]
    pub fn limit_around(&self) -> Option<&Arc<LimitedArena>> {
        self.limited.as_ref()?.innermost_open()
    }

    pub fn is_outside_limits(&self) -> bool {
        self.options.purpose != Purpose::Unscoped && self.limit_around().is_none()
    }

    /// This arena, then its ancestors.
    pub fn lineage(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> {
        let mut next = Some(self.clone());
        iter::from_fn(move || next.take().inspect(|arena| next = arena.parent.borrow().clone()))
    }

    pub fn is_within(self: &Rc<Self>, other: &Rc<Self>) -> bool {
        Rc::ptr_eq(self, other) || self.lineage().any(|arena| Rc::ptr_eq(&arena, other))
    }

    /// Where escaping tensors go. The direct parent may have closed first.
    pub fn open_parent(&self) -> Option<Rc<Self>> {
        self.parent.borrow().as_ref()?.lineage().find(|arena| arena.is_open())
    }

    /// The last step of closing, but for the account.
    #[inline]
    pub fn finish(&self) {
        self.spilling.as_ref().inspect(|spilling| spilling.finish(&self.site));
        if let Some(recorder) = &self.recorder {
            recorder.add(self.this_pass());
            self.spilling.as_ref().inspect(|spilling| recorder.add_spilled(spilling.moved()));
        }
        // Arenas that overlap, each opening before the last closes, would otherwise form a chain.
        if self.parent.borrow().as_ref().is_some_and(|parent| !parent.is_open()) {
            self.parent.replace(self.open_parent());
        }
    }

    pub fn may_have_survivors(&self) -> bool {
        let has_objects = !self.members.is_empty() || !self.handed_on.borrow().is_empty();
        has_objects || self.account().devices().into_iter().any(|it| self.account().live_on(it) > 0)
    }

    /// As a message starts.
    pub fn describe(&self) -> String {
        self.options.describe(&self.site.line)
    }

    pub fn this_pass(&self) -> Row {
        Row {
            line: self.site.line.clone(),
            parent: self.parent.borrow().as_ref().map(|parent| parent.site.line.clone()),
            name: self.options.name.clone(),
            passes: 1,
            totals: self.ledger.stats(),
        }
    }
}

impl Drop for Arena {
    /// Lets go of the ancestors in a loop, since there may be too many to recurse through.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(ancestor) = next.filter(|ancestor| Rc::strong_count(ancestor) == 1) {
            next = ancestor.parent.take();
        }
    }
}
