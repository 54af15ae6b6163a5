//! The loops of a control-flow graph.
//!
//! A backward jump does not show a loop, since from 3.12 handlers lie at the end of the code.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;

use super::flow::{Edge, Flow};
use crate::cpython::code::Code;

pub(super) struct Loop {
    pub(super) head: usize,
    /// The nodes from which another pass can follow.
    pub(super) repeating: Vec<usize>,
}

impl Loop {
    pub(super) fn all_in(flow: &Flow) -> Vec<Self> {
        let gather = |(head, mut work): (usize, Vec<usize>)| {
            let (mut seen, mut repeating) = (FxHashSet::from_iter([head]), vec![head]);
            while let Some(node) = work.pop() {
                if node > head && seen.insert(node) {
                    repeating.push(node);
                    work.extend(flow.0[node].predecessors.iter().map(|&(from, _)| from));
                }
            }
            Self { head, repeating }
        };
        back_edges(flow).into_iter().map(gather).collect()
    }

    /// The lines of the loop's statement. Only they tell code before a `break` from code after it.
    pub(super) fn lines(&self, code: Code, flow: &Flow) -> RangeInclusive<u32> {
        let head = &flow.0[self.head];
        let spans = self.repeating.iter().map(|&node| flow.0[node].span.clone());
        let (first, last) = line_bounds(code, spans.flatten());
        // A last branch that ends in `break` repeats nothing, so its lines are still missing.
        let (_, end) = match head.loop_exit.filter(|&exit| head.handler != Some(exit)) {
            Some(exit) => line_bounds(code, head.span.start..flow.0[exit].span.start),
            None => {
                let branch = self.last_branch(code, flow, first..=last).into_iter();
                line_bounds(code, branch.flat_map(|node| flow.0[node].span.clone()))
            }
        };
        first..=last.max(end)
    }

    /// The nodes below `lines` that only the loop's body leads to. Its test leads to what follows.
    fn last_branch(&self, code: Code, flow: &Flow, lines: RangeInclusive<u32>) -> Vec<usize> {
        let line = |node: usize| code.line_number(flow.0[node].span.end - 1);
        let body = self.repeating.iter().copied().filter(|&node| line(node) != *lines.start());
        let mut inside: FxHashSet<usize> = body.collect();
        let mut work: BTreeSet<usize> =
            inside.iter().flat_map(|&node| &flow.0[node].successors).copied().collect();
        let mut branch = Vec::new();
        while let Some(index) = work.pop_first() {
            let node = &flow.0[index];
            let is_from_inside =
                |&(from, edge): &(usize, Edge)| edge == Edge::Plain && inside.contains(&from);
            if code.line_number(node.span.start) > *lines.end()
                && node.predecessors.iter().all(is_from_inside)
                && inside.insert(index)
            {
                branch.push(index);
                work.extend(&node.successors);
            }
        }
        branch
    }

    /// The nodes that one pass can reach while it stays on those lines.
    pub(super) fn body(&self, code: Code, flow: &Flow, lines: &RangeInclusive<u32>) -> Vec<usize> {
        let mut seen: FxHashSet<usize> = self.repeating.iter().copied().collect();
        let (mut body, mut next) = (self.repeating.clone(), 0);
        while let Some(&node) = body.get(next) {
            body.extend(flow.0[node].successors.iter().filter(|&&to| {
                let line = code.line_number(flow.0[to].span.start);
                to > self.head && (line == 0 || lines.contains(&line)) && seen.insert(to)
            }));
            next += 1;
        }
        body.sort_unstable();
        body
    }
}

fn line_bounds(code: Code, units: impl Iterator<Item = usize>) -> (u32, u32) {
    let lines = units.map(|unit| code.line_number(unit)).filter(|&line| line != 0);
    lines.fold((u32::MAX, 0), |(first, last), line| (first.min(line), last.max(line)))
}

/// For each loop's head, the nodes that jump back to it. Found by a depth-first search.
fn back_edges(flow: &Flow) -> BTreeMap<usize, Vec<usize>> {
    #[derive(Clone, Copy)]
    enum State {
        Unseen,
        OnPath,
        Done,
    }
    let mut found = BTreeMap::<_, Vec<_>>::new();
    let mut states = vec![State::Unseen; flow.0.len()];
    let mut path = Vec::from_iter(flow.0.first().map(|entry| (0, entry.successors.iter())));
    while let Some((node, successors)) = path.last_mut() {
        states[*node] = State::OnPath;
        match successors.next().map(|&to| (to, states[to])) {
            Some((to, State::Unseen)) => path.push((to, flow.0[to].successors.iter())),
            Some((to, State::OnPath)) => found.entry(to).or_default().push(*node),
            Some((_, State::Done)) => {}
            None => {
                states[*node] = State::Done;
                path.pop();
            }
        }
    }
    found
}
