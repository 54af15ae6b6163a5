//! The state of one arena. It lives on the heap, because any thread may be the one to close it.

use std::cell::{Cell, RefCell};
use std::iter;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;

use super::generation::Generation;
use super::members::Members;
use super::options::{Options, Policy, Purpose};
use super::profile::Attribution;
use super::recorder::{Recorder, Row};
use super::site::Site;
use super::spill::Spilling;
use crate::budget::{Account, Budget, Limits, Pass};
use crate::leaks::Line;
use crate::python::cpython::CallId;
use crate::scope::Ledger;
use crate::sys::graph;

/// How an arena is tied to the call stack.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Attachment {
    /// By a `with` in a frame that stays on the stack until the arena closes.
    Running(CallId),
    /// By a frame that may leave the stack, as a generator does. Meanwhile the arena is not current.
    Resumable(CallId),
    /// By nothing: callbacks open and close it.
    Floating,
}

pub(crate) struct Arena {
    pub(crate) options: Options,
    pub(crate) ledger: Ledger,
    pub(crate) spilling: Option<Spilling>,
    parent: RefCell<Option<Rc<Arena>>>,
    pub(crate) site: Rc<Site>,
    /// How many arenas were opened at its site before it.
    pub(super) pass: u64,
    pub(super) attachment: Attachment,
    pub(crate) recorder: Option<Rc<Recorder>>,
    pub(crate) attribution: Option<Attribution>,
    /// The sequence number of the first autograd node that the block can have made.
    pub(crate) first_node: u64,
    pub(crate) members: Members<Self>,
    /// What `keep` and `escape` took out of it, by address and serial, where its end needs to know.
    pub(crate) handed_on: RefCell<Vec<(usize, u64)>>,
    /// Whether it, or an arena around it, needs `handed_on`.
    pub(super) notes_handed_on: bool,
    pub(crate) has_adopted: Cell<bool>,
    /// Read without the GIL.
    is_open: AtomicBool,
    generation: Generation,
}

impl Arena {
    #[inline]
    pub(super) fn new(
        py: Python<'_>,
        options: Options,
        parent: Option<Rc<Self>>,
        line: &Line,
        attachment: Attachment,
    ) -> Self {
        let site = Site::at(py, options.line.as_ref().unwrap_or(line));
        let pass = site.passes.get();
        site.passes.set(pass + u64::from(options.purpose != Purpose::Unscoped));
        let no_limits = Limits::default();
        let mut budget = Budget::with_limits(
            parent.as_ref().map(|parent| &parent.ledger.budget),
            if options.dry_run { &no_limits } else { &options.limit.by_device },
            Some(Pass { leftover: site.leftover, number: pass }),
        );
        let spill = options.spill.as_ref().filter(|_| !options.dry_run);
        let spilling = spill.map(|it| it.start(&mut budget, &options.limit.by_device, &site));
        let attribution = (options.needs_attribution())
            .then(|| Attribution::open(py, &options, &site.line, &mut budget));
        let outer_recorder = parent.as_ref().and_then(|parent| parent.recorder.clone());
        Self {
            recorder: Recorder::for_arena(&options, budget.account(), outer_recorder),
            attribution,
            attachment,
            first_node: if options.free_graphs || options.policy == Policy::All {
                graph::next_sequence()
            } else {
                0
            },
            ledger: Ledger::new(budget),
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
    pub(crate) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed) && !self.is_inherited()
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(super) fn mark_closed(&self) {
        self.is_open.store(false, Relaxed);
    }

    #[inline]
    pub(crate) fn account(&self) -> &Account {
        self.ledger.budget.account()
    }

    /// This arena, then its ancestors.
    pub(crate) fn lineage(self: &Rc<Self>) -> impl Iterator<Item = Rc<Self>> {
        let mut next = Some(self.clone());
        iter::from_fn(move || next.take().inspect(|arena| next = arena.parent.borrow().clone()))
    }

    pub(crate) fn is_within(self: &Rc<Self>, other: &Rc<Self>) -> bool {
        Rc::ptr_eq(self, other) || self.lineage().any(|arena| Rc::ptr_eq(&arena, other))
    }

    /// Where escaping tensors go. The direct parent may have closed first.
    pub(super) fn open_parent(&self) -> Option<Rc<Self>> {
        self.parent.borrow().as_ref()?.lineage().find(|arena| arena.is_open())
    }

    /// The last step of closing.
    #[inline]
    pub(crate) fn finish(&self) {
        self.ledger.budget.close();
        self.spilling.as_ref().inspect(|spilling| spilling.finish(&self.site));
        self.record_pass();
        // Arenas that overlap, each opening before the last closes, would otherwise form a chain.
        if self.parent.borrow().as_ref().is_some_and(|parent| !parent.is_open()) {
            self.parent.replace(self.open_parent());
        }
    }

    pub(crate) fn may_have_survivors(&self) -> bool {
        let has_objects = !self.members.is_empty() || !self.handed_on.borrow().is_empty();
        has_objects || self.account().devices().into_iter().any(|it| self.account().live_on(it) > 0)
    }

    /// As a message starts.
    pub(crate) fn describe(&self) -> String {
        match &self.options.name {
            Some(name) => format!("The arena {name:?} at {}", self.site.line),
            None => format!("The arena at {}", self.site.line),
        }
    }

    /// Adds this pass to the arena tree of the report that is being gathered, if one is.
    #[inline]
    fn record_pass(&self) {
        if let Some(recorder) = &self.recorder {
            recorder.add(self.this_pass());
            self.spilling.as_ref().inspect(|spilling| recorder.add_spilled(spilling.moved()));
        }
    }

    pub(crate) fn this_pass(&self) -> Row {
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
