//! What all the passes of one `with` line share.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::{FxBuildHasher, FxHashMap};
use torcharena_core::budget::Leftover;
use torcharena_core::leaks::{Growth, Level, Line, ProcessGrowth};
use torcharena_core::pager::PassStart;
use torcharena_core::spill::LastPasses;

use crate::cpython::Gil;

pub struct Site {
    pub line: Line,
    pub leftover: &'static Leftover,
    pub passes: Cell<u64>,
    /// Where its last pass began for the pager, and what that had to spill from GPUs.
    pub pass_start: Cell<PassStart>,
    pub lessons: RefCell<LastPasses>,
    /// Python objects that have outlived their pass, and their bytes outside the pool.
    pub survivors: Cell<usize>,
    pub unpooled_bytes: Cell<usize>,
    pub growth: RefCell<Growth>,
    pub climb: RefCell<ProcessGrowth>,
    /// The count of births, and the resident bytes outside the pool, when those were first read.
    pub first_measure: Cell<Option<(u64, isize)>>,
    /// What the package remembers of the leak watch's censuses. Dropping it runs no finalizer.
    pub notes: OnceCell<Py<PyDict>>,
    pub is_judging: Cell<bool>,
    pub has_warned: Cell<bool>,
}

struct Sites {
    by_line: FxHashMap<u64, Rc<Site>>,
    prune_at: usize,
    /// From pruned sites. They are reused and never freed, since any thread's free may touch one.
    spare_leftovers: Vec<&'static Leftover>,
}

// SAFETY: sites are copied and dropped only under the GIL.
static SITES: Gil<Sites> = unsafe {
    Gil::with_counts(Sites {
        by_line: FxHashMap::with_hasher(FxBuildHasher),
        prune_at: 0,
        spare_leftovers: Vec::new(),
    })
};

impl Site {
    #[inline]
    pub fn at(py: Python<'_>, line: &Line) -> Rc<Self> {
        let mut sites = SITES.write(py);
        sites.by_line.get(&line.id).cloned().unwrap_or_else(|| sites.add(line))
    }

    /// What earlier passes have left alive.
    #[inline]
    pub fn level(&self) -> Level {
        let blocks = self.leftover.blocks.load(Relaxed).max(0) as usize;
        let bytes = self.charged_bytes() + self.unpooled_bytes.get();
        Level { survivors: self.survivors.get() + blocks, bytes }
    }

    /// The part of that which is in accounts, on all devices.
    #[inline]
    pub fn charged_bytes(&self) -> usize {
        self.leftover.bytes.load(Relaxed).max(0) as usize
    }
}

impl Sites {
    #[cold]
    fn add(&mut self, line: &Line) -> Rc<Site> {
        if self.by_line.len() >= self.prune_at {
            // A site can go once its code has, and all that its passes made.
            let is_finished = |_: &u64, site: &mut Rc<Site>| {
                Rc::strong_count(site) == 1
                    && !site.line.has_other_users(1)
                    && site.level().survivors == 0
            };
            self.spare_leftovers
                .extend(self.by_line.extract_if(is_finished).map(|it| it.1.leftover));
            self.prune_at = 2 * self.by_line.len() + 64;
        }
        let site = Rc::new(Site {
            line: line.clone(),
            leftover: self.spare_leftovers.pop().unwrap_or_else(|| Box::leak(Box::default())),
            passes: Cell::new(0),
            pass_start: Cell::default(),
            lessons: RefCell::default(),
            survivors: Cell::new(0),
            unpooled_bytes: Cell::new(0),
            growth: RefCell::default(),
            climb: RefCell::default(),
            first_measure: Cell::new(None),
            notes: OnceCell::new(),
            is_judging: Cell::new(false),
            has_warned: Cell::new(false),
        });
        self.by_line.insert(line.id, site.clone());
        site
    }
}
