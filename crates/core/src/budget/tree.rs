//! The arithmetic of nested accounts, at a cost that does not grow with their depth.
//!
//! An account's bytes include those of the accounts inside it, yet a charge visits no ancestor.
//! The tree keeps one running `total`, and the *path* from its root to the *current* account, which
//! is the one charged or refunded last. While an account is on the path, all that happens happens
//! inside it, so the bytes `outside` it are constant. Therefore:
//!
//! - its live bytes are `total - outside`;
//! - its peak is the highest `total` since it joined the path, less `outside`;
//! - its limit is a ceiling on `total`, and only the lowest ceiling on the path needs checking.
//!
//! Nothing happens inside an account that is off the path, so it stores its figures as they are.
//! An operation costs the distance from the current account to its own, which is mostly 0 or 1.
//!
//! An account is *forgotten* once no handle can read it. It then stays off the path, its children
//! move up past it, and it goes when its last block does.

use std::{iter, mem};

use super::totals::Pass;
use crate::thresholds::{MOST_TIGHT_LIMITS, RETAINED_ACCOUNTS};

/// An account's place in its tree.
pub(super) type Index = usize;

/// The parent of outermost accounts. It has no limit, is always on the path, and never goes.
pub(super) const ROOT: Index = 0;
pub(super) const UNLIMITED: usize = usize::MAX;

pub(super) struct Tree {
    total: usize,
    current: Step,
    nodes: Vec<Node>,
    /// The first unused node, or `ROOT` for none. Each has the next as its parent.
    vacant: Index,
}

/// An account on the path.
#[derive(Clone, Copy)]
struct Step {
    index: Index,
    /// The most that the limits from the root to here let `total` be. It is never below `total`,
    /// but is lower than it need be after a limit is lifted.
    ceiling: usize,
    /// The highest `total` since it joined the path, not counting what later steps have seen.
    highest: usize,
}

struct Node {
    parent: Index,
    place: Place,
    /// As of when it last left the path.
    peak: usize,
    limit: usize,
    pass: Option<Pass>,
    is_closed: bool,
    /// These two leave out the accounts inside it.
    blocks: usize,
    own_bytes: usize,
    handles: usize,
    children: usize,
}

#[derive(Clone, Copy)]
enum Place {
    /// `above` is the parent's step.
    OnPath {
        outside: usize,
        above: Step,
    },
    OffPath {
        live: usize,
    },
}

/// Why bytes cannot be charged.
pub(super) enum Excess {
    /// The innermost account whose limit they would exceed.
    Limit { index: Index, limit: usize, live: usize },
    /// The total would be more than an address space holds.
    Overflow,
}

impl Node {
    fn new(parent: Index, limit: usize, pass: Option<Pass>) -> Self {
        Self {
            parent,
            place: Place::OffPath { live: 0 },
            peak: 0,
            limit,
            pass,
            is_closed: false,
            blocks: 0,
            own_bytes: 0,
            handles: 1,
            children: 0,
        }
    }

    fn is_on_path(&self) -> bool {
        matches!(self.place, Place::OnPath { .. })
    }

    fn is_forgotten(&self) -> bool {
        self.handles == 0
    }

    /// From its closing on, its own blocks count there too.
    #[cold]
    fn add_to_leftover(&self, blocks: usize, bytes: usize) {
        if let Some(pass) = self.pass {
            pass.leftover.add(blocks, bytes);
        }
    }
}

/// Opening, closing and reading accounts.
impl Tree {
    pub(super) const fn new() -> Self {
        Self {
            total: 0,
            current: Step { index: ROOT, ceiling: UNLIMITED, highest: 0 },
            nodes: Vec::new(),
            vacant: ROOT,
        }
    }

    /// Adds an account that has one handle.
    #[inline]
    pub(super) fn open(&mut self, parent: Index, limit: usize, pass: Option<Pass>) -> Index {
        if parent != ROOT {
            // Or arenas that each open before the last one closes would form an endless chain.
            self.skip_forgotten_ancestors(parent);
        } else if self.nodes.is_empty() {
            self.add_root();
        }
        self.nodes[parent].children += 1;
        if self.vacant == ROOT {
            self.add_vacancy();
        }
        let index = self.vacant;
        self.vacant = mem::replace(&mut self.nodes[index], Node::new(parent, limit, pass)).parent;
        index
    }

    #[cold]
    fn add_root(&mut self) {
        let place = Place::OnPath { outside: 0, above: self.current };
        self.nodes.push(Node { place, ..Node::new(ROOT, UNLIMITED, None) });
    }

    #[cold]
    fn add_vacancy(&mut self) {
        self.vacant = self.nodes.len();
        self.nodes.push(Node::new(ROOT, UNLIMITED, None));
    }

    #[inline]
    pub(super) fn close(&mut self, index: Index) {
        let node = &mut self.nodes[index];
        node.limit = UNLIMITED;
        if !mem::replace(&mut node.is_closed, true) && node.blocks > 0 {
            node.add_to_leftover(node.blocks, node.own_bytes);
        }
    }

    pub(super) fn add_handle(&mut self, index: Index) {
        self.nodes[index].handles += 1;
    }

    /// The account must be closed before its last handle goes.
    #[inline]
    pub(super) fn drop_handle(&mut self, index: Index) {
        self.nodes[index].handles -= 1;
        if self.nodes[index].is_forgotten() {
            while self.nodes[index].is_on_path() {
                self.step_out();
            }
            if self.nodes[index].children > 0 {
                // Its ancestors may have been forgotten only after its children were opened.
                self.skip_forgotten_ancestors(index);
            }
            self.remove_if_unused(index);
        }
    }

    #[inline]
    pub(super) fn live(&self, index: Index) -> usize {
        match self.nodes[index].place {
            Place::OnPath { outside, .. } => self.total - outside,
            Place::OffPath { live } => live,
        }
    }

    pub(super) fn peak(&self, index: Index) -> usize {
        let node = &self.nodes[index];
        let Place::OnPath { outside, .. } = node.place else { return node.peak };
        let mut highest = 0;
        for step in self.path_upwards() {
            highest = highest.max(step.highest);
            if step.index == index {
                break;
            }
        }
        node.peak.max(highest - outside)
    }

    pub(super) fn pass(&self, index: Index) -> Option<Pass> {
        self.nodes[index].pass
    }

    pub(super) fn is_closed(&self, index: Index) -> bool {
        self.nodes[index].is_closed
    }

    pub(super) fn has_one_handle(&self, index: Index) -> bool {
        self.nodes[index].handles == 1
    }

    pub(super) fn is_within(&mut self, inner: Index, outer: Index) -> bool {
        self.move_to(inner);
        self.nodes.get(outer).is_some_and(Node::is_on_path)
    }

    /// How many accounts it holds.
    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        let vacancies = iter::successors(Some(self.vacant), |&it| Some(self.nodes[it].parent));
        self.nodes.len() - 1 - vacancies.take_while(|&it| it != ROOT).count()
    }
}

/// Charging and refunding.
impl Tree {
    /// Makes the account current, and checks that `bytes` more would fit.
    #[inline(always)]
    pub(super) fn admit(&mut self, index: Index, bytes: usize) -> Result<(), Excess> {
        self.move_to(index);
        if self.fits(bytes) { Ok(()) } else { self.admit_above_ceiling(bytes) }
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, index: Index, bytes: usize) -> Result<(), Excess> {
        self.admit(index, bytes)?;
        self.take(index, bytes);
        self.note_peak(index);
        Ok(())
    }

    /// Adds bytes that were admitted under this hold of the lock.
    #[inline(always)]
    pub(super) fn take(&mut self, index: Index, bytes: usize) {
        self.move_to(index);
        self.total += bytes;
        let node = &mut self.nodes[index];
        node.blocks += 1;
        node.own_bytes += bytes;
        if node.is_closed {
            node.add_to_leftover(1, bytes);
        }
    }

    #[inline(always)]
    pub(super) fn note_peak(&mut self, index: Index) {
        self.move_to(index);
        if self.total > self.current.highest {
            self.current.highest = self.total;
        }
    }

    #[inline(always)]
    pub(super) fn refund(&mut self, index: Index, bytes: usize) {
        self.move_to(index);
        self.total -= bytes;
        let node = &mut self.nodes[index];
        node.blocks -= 1;
        node.own_bytes -= bytes;
        if node.is_closed {
            self.settle_after_closing(index, bytes);
        }
    }

    #[inline(never)]
    fn settle_after_closing(&mut self, index: Index, refunded: usize) {
        if let Some(pass) = self.nodes[index].pass {
            pass.leftover.remove_block(refunded);
        }
        self.remove_if_unused(index);
    }

    /// The least room under a limit that is at least half used.
    pub(super) fn tight_room(&mut self, index: Index) -> Option<usize> {
        self.move_to(index);
        let figures =
            self.path_upwards().map(|it| (self.nodes[it.index].limit, self.live(it.index)));
        figures
            .take(MOST_TIGHT_LIMITS)
            .filter(|&(limit, live)| live >= limit / 2)
            .map(|(limit, live)| limit.saturating_sub(live))
            .min()
    }

    #[inline]
    fn fits(&self, bytes: usize) -> bool {
        bytes <= self.current.ceiling - self.total
    }

    #[cold]
    fn admit_above_ceiling(&mut self, bytes: usize) -> Result<(), Excess> {
        for Step { index, .. } in self.path_upwards() {
            let (limit, live) = (self.nodes[index].limit, self.live(index));
            if live.saturating_add(bytes) > limit {
                return Err(Excess::Limit { index, limit, live });
            }
        }
        // The ceiling may come from a limit that has been lifted since. Coming back renews it.
        let index = self.current.index;
        self.move_to(ROOT);
        self.move_to(index);
        if self.fits(bytes) { Ok(()) } else { Err(Excess::Overflow) }
    }
}

/// Moving the path.
impl Tree {
    fn path_upwards(&self) -> impl Iterator<Item = Step> {
        iter::successors(Some(self.current), |step| match self.nodes[step.index].place {
            Place::OnPath { above, .. } if step.index != ROOT => Some(above),
            _ => None,
        })
    }

    /// Ends the path at an account or, if that is forgotten, at the nearest ancestor that is not.
    #[inline]
    fn move_to(&mut self, index: Index) {
        if self.current.index != index {
            self.move_to_another(index);
        }
    }

    #[cold]
    #[inline(never)]
    fn move_to_another(&mut self, index: Index) {
        let node = &self.nodes[index];
        if node.parent == self.current.index && !node.is_forgotten() {
            self.step_into(index);
        } else {
            self.move_far(index);
        }
    }

    #[inline(never)]
    fn move_far(&mut self, mut index: Index) {
        if self.nodes[index].is_forgotten() {
            index = self.skip_forgotten_ancestors(index);
        }
        // Climb to the path, turning the parent links round so that they lead back down.
        let mut below = ROOT;
        while !self.nodes[index].is_on_path() {
            let parent = self.skip_forgotten_ancestors(index);
            self.nodes[index].parent = below;
            (below, index) = (index, parent);
        }
        while self.current.index != index {
            self.step_out();
        }
        while below != ROOT {
            let next = mem::replace(&mut self.nodes[below].parent, self.current.index);
            self.step_into(below);
            below = next;
        }
    }

    #[inline(always)]
    fn step_into(&mut self, child: Index) {
        let node = &mut self.nodes[child];
        let Place::OffPath { live } = node.place else { unreachable!("it is below the path") };
        let outside = self.total - live;
        node.place = Place::OnPath { outside, above: self.current };
        let ceiling = self.current.ceiling.min(outside.saturating_add(node.limit));
        self.current = Step { index: child, ceiling, highest: self.total };
    }

    #[inline(always)]
    fn step_out(&mut self) {
        let Step { index, highest, .. } = self.current;
        let node = &mut self.nodes[index];
        let Place::OnPath { outside, above } = node.place else { unreachable!("it is current") };
        node.place = Place::OffPath { live: self.total - outside };
        node.peak = node.peak.max(highest - outside);
        self.current = Step { highest: above.highest.max(highest), ..above };
    }
}

/// Letting forgotten accounts go.
impl Tree {
    /// Returns the nearest ancestor that is not forgotten, which becomes the parent.
    #[inline(always)]
    pub(super) fn skip_forgotten_ancestors(&mut self, index: Index) -> Index {
        if self.nodes[self.nodes[index].parent].is_forgotten() {
            self.compress_chain_above(index);
        }
        self.nodes[index].parent
    }

    /// Moves up each forgotten account on the way too, so that no chain is climbed twice.
    #[inline(never)]
    fn compress_chain_above(&mut self, mut index: Index) {
        let mut target = self.nodes[index].parent;
        while self.nodes[target].is_forgotten() {
            target = self.nodes[target].parent;
        }
        while index != target {
            let parent = mem::replace(&mut self.nodes[index].parent, target);
            self.nodes[target].children += 1;
            self.nodes[parent].children -= 1;
            self.remove_if_unused(index);
            index = parent;
        }
    }

    /// Removes an account that nothing refers to, and then each ancestor that only it kept.
    #[inline(always)]
    fn remove_if_unused(&mut self, mut index: Index) {
        while let Node { handles: 0, blocks: 0, children: 0, parent, .. } = self.nodes[index] {
            self.nodes[index].parent = mem::replace(&mut self.vacant, index);
            self.nodes[parent].children -= 1;
            index = parent;
        }
        if self.nodes.len() > RETAINED_ACCOUNTS && self.nodes[ROOT].children == 0 {
            self.clear();
        }
    }

    #[cold]
    fn clear(&mut self) {
        *self = Self::new();
    }
}
