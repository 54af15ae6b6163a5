//! Sorts the names that a `with` body assigns into its locals, and those carried to its next pass.

use std::cell::OnceCell;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::access::{Access, Place};
use super::callees::Callees;
use super::flow::{Edge, Flow};
use super::liveness::{Paths, Region};
use super::loops::Loop;
use crate::cpython::code::Code;

/// What all the `with` statements of a code object share.
pub(super) struct Analysis {
    flow: Flow,
    loops: Vec<(Loop, OnceCell<Pass>)>,
    /// For each node, the loops that can repeat it.
    loops_around: Vec<Vec<usize>>,
}

/// What a pass of a loop reads from earlier passes, of the names that the loop assigns.
struct Pass {
    region: Region,
    on_usual_paths: FxHashSet<Place>,
    on_any_path: FxHashSet<Place>,
}

impl Analysis {
    pub(super) fn of(callees: Callees) -> Self {
        let flow = Flow::of(callees);
        let loops = Loop::all_in(&flow);
        let mut loops_around = vec![Vec::new(); flow.0.len()];
        for (index, found) in loops.iter().enumerate() {
            found.repeating.iter().for_each(|&node| loops_around[node].push(index));
        }
        let loops = loops.into_iter().map(|found| (found, OnceCell::new())).collect();
        Self { flow, loops, loops_around }
    }

    /// `body` is in code units. The result is in the order of first assignment.
    pub(super) fn locals(&self, code: Code, body: &[Range<usize>]) -> Vec<Place> {
        let flow = &self.flow;
        let nodes = body.iter().flat_map(|units| flow.at(units.start)..flow.at(units.end));
        let nodes: Vec<_> = nodes.collect();
        let Some(&entry) = nodes.first() else { return Vec::new() };
        let region = Region { entry, nodes, lines: 0..=u32::MAX };
        let mut order: Vec<_> = assigned(flow, &region).collect();
        let mut locals: FxHashSet<_> = order.iter().copied().collect();
        locals.retain(|&place| !matches!(place, Place::Slot(slot) if code.is_nonlocal(slot)));

        // An unusual path can only find an old value if there is a loop to bring it there.
        let around = &self.loops_around[entry];
        let paths = if around.is_empty() { Paths::Usual } else { Paths::AllBut(&[]) };
        locals = &locals - &region.live_at_entry(flow, paths, |place| locals.contains(&place));

        // These edges skip the block to reach code after it, and using a local there is an error.
        let empty_loops = around.iter().map(|&index| Edge::EmptyLoop(self.loops[index].0.head));
        let excluded: Vec<_> = empty_loops.chain([Edge::Suppress(entry)]).collect();
        for (found, pass) in around.iter().map(|&index| &self.loops[index]) {
            let pass = pass.get_or_init(|| Pass::of(code, flow, found));
            locals.retain(|place| !pass.on_usual_paths.contains(place));
            // The two shared answers settle nearly every name, with no walk for each block.
            let is_in_doubt = |place| locals.contains(&place) && pass.on_any_path.contains(&place);
            if locals.iter().copied().any(is_in_doubt) {
                let paths = Paths::AllBut(&excluded);
                locals = &locals - &pass.region.live_at_entry(flow, paths, is_in_doubt);
            }
        }
        order.retain(|place| locals.remove(place));
        order
    }
}

impl Pass {
    fn of(code: Code, flow: &Flow, found: &Loop) -> Self {
        let lines = found.lines(code, flow);
        let region = Region { entry: found.head, nodes: found.body(code, flow, &lines), lines };
        let names: FxHashSet<_> = assigned(flow, &region).collect();
        let live = |paths| region.live_at_entry(flow, paths, |place| names.contains(&place));
        let (mut on_usual_paths, on_any_path) = (live(Paths::Usual), live(Paths::AllBut(&[])));
        // The compiler may copy a `while` test to the loop's end. It still begins the next pass.
        let head = &flow.0[found.head];
        if head.loop_exit.is_none() {
            let first_line = code.line_number(head.span.start);
            let test = region.reads(flow).filter(|&(.., line)| line < first_line);
            on_usual_paths.extend(test.map(|(_, place, _)| place));
        }
        Self { region, on_usual_paths, on_any_path }
    }
}

fn assigned<'a>(flow: &'a Flow, region: &'a Region) -> impl Iterator<Item = Place> {
    let writes = region.nodes.iter().flat_map(|&node| &flow.0[node].writes);
    writes.filter(|(_, access)| *access == Access::Write).map(|&(place, _)| place)
}
