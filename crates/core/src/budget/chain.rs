//! The blocks that are open around a piece of work, as a list that other work can inherit.
//!
//! A link never changes its place, so whoever holds one holds all those around it. Closing only
//! marks it, for all its holders at once.

use std::iter;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::thresholds::SHORT_CHAIN;

pub struct Link<T> {
    pub value: T,
    pub(super) outer: Option<Arc<Self>>,
    /// How many links are around it.
    pub(super) depth: usize,
    /// The depth at which closed links are next left out.
    compact_at: usize,
    /// Its copies share this.
    is_open: Arc<AtomicBool>,
}

impl<T: Clone> Link<T> {
    pub fn open(value: T, around: Option<&Arc<Self>>) -> Arc<Self> {
        // Without this, tasks that each start their successor would grow an endless chain.
        let outer = match around.and_then(Self::innermost_open) {
            Some(outer) if outer.depth >= outer.compact_at => outer.without_closed(),
            outer => outer.cloned(),
        };
        let compact_at = outer.as_ref().map_or(SHORT_CHAIN, |outer| outer.compact_at);
        Self::new(value, outer, compact_at, Arc::new(AtomicBool::new(true)))
    }

    /// The same block inside others. It closes when the original does.
    pub fn copy_inside(&self, around: Option<Arc<Self>>) -> Arc<Self> {
        let compact_at = around.as_ref().map_or(0, |outer| 2 * outer.depth) + SHORT_CHAIN;
        Self::new(self.value.clone(), around, compact_at, self.is_open.clone())
    }

    pub(super) fn without_closed(self: &Arc<Self>) -> Option<Arc<Self>> {
        let open: Vec<_> = self.open_links().collect();
        open.into_iter().rfold(None, |outer, link| Some(link.copy_inside(outer)))
    }
}

impl<T> Link<T> {
    /// For a chain whose links never close, and so need no leaving out.
    pub(super) fn permanent(value: T, outer: Option<Arc<Self>>) -> Arc<Self> {
        Self::new(value, outer, usize::MAX, Arc::new(AtomicBool::new(true)))
    }

    fn new(
        value: T,
        outer: Option<Arc<Self>>,
        compact_at: usize,
        is_open: Arc<AtomicBool>,
    ) -> Arc<Self> {
        let depth = outer.as_ref().map_or(0, |outer| outer.depth + 1);
        Arc::new(Self { value, outer, depth, compact_at, is_open })
    }

    /// The same for a link and its copies, and different from that of any other that is alive.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.is_open) as usize
    }

    pub(super) fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    pub(super) fn has_copies(&self) -> bool {
        Arc::strong_count(&self.is_open) > 1
    }

    pub(super) fn mark_closed(&self) {
        self.is_open.store(false, Relaxed);
    }

    /// Itself, or else the nearest around it that is open.
    pub fn innermost_open(self: &Arc<Self>) -> Option<&Arc<Self>> {
        self.open_links().next()
    }

    /// Innermost first.
    pub fn open_links(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        self.links().filter(|link| link.is_open())
    }

    pub(super) fn links(self: &Arc<Self>) -> impl Iterator<Item = &Arc<Self>> {
        iter::successors(Some(self), |link| link.outer.as_ref())
    }
}

impl<T> Drop for Link<T> {
    /// In a loop, since there may be too many to recurse through.
    fn drop(&mut self) {
        while let Some(mut outer) = self.outer.take().and_then(Arc::into_inner) {
            self.outer = outer.outer.take();
        }
    }
}
