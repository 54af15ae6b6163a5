//! The control-flow graph of a code object, with its exception edges.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::access::{ANY_NAME, Access, Lookup, Place, Runs, accesses};
use super::callees::Callees;
use super::idioms::{loop_is_never_empty, manager_never_suppresses};
use crate::cpython::bytecode::Instruction;
use crate::cpython::code::Code;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Edge {
    Plain,
    /// To a handler, from anywhere in the node.
    Raise,
    /// Past a `for` loop that runs zero times, with the node at its head.
    EmptyLoop(usize),
    /// Out of a `with` whose `__exit__` swallows the exception, with the first node of its body.
    Suppress(usize),
}

/// A basic block, all of whose instructions have the same handler.
#[derive(Default)]
pub(super) struct Node {
    /// In code units.
    pub(super) span: Range<usize>,
    pub(super) handler: Option<usize>,
    /// For the head of a `for` loop, the node that follows the loop.
    pub(super) loop_exit: Option<usize>,
    pub(super) successors: Vec<usize>,
    pub(super) predecessors: Vec<(usize, Edge)>,
    /// Reads of what the node has not yet written, with their line numbers.
    pub(super) reads: Vec<(Place, u32)>,
    pub(super) writes: Vec<(Place, Access)>,
}

/// The nodes, in bytecode order.
pub(super) struct Flow(pub(super) Vec<Node>);

impl Flow {
    pub(super) fn of(callees: Callees) -> Self {
        let (code, all) = (callees.code, callees.code.bytecode());
        let pieces = basic_blocks(&all);
        let node = |piece: &&[Instruction]| Node {
            span: piece[0].start..piece[piece.len() - 1].end,
            ..Node::default()
        };
        let mut flow = Self(pieces.iter().map(node).collect());
        flow.add_edges(callees, &all, &pieces);
        flow.add_accesses(code, &pieces);
        flow
    }

    /// The node that holds a code unit.
    pub(super) fn at(&self, position: usize) -> usize {
        self.0.partition_point(|node| node.span.end <= position)
    }

    /// The handlers that an exception in the node may reach, innermost first.
    pub(super) fn handlers(&self, node: usize) -> impl Iterator<Item = usize> {
        let outer = |&handler: &usize| self.0[handler].handler;
        std::iter::successors(outer(&node), outer).take(self.0.len())
    }

    fn add_edges(&mut self, callees: Callees, all: &[Instruction], pieces: &[&[Instruction]]) {
        // By handler: the first node that it protects.
        let mut first_protected = FxHashMap::default();
        // By the position of the test of what `__exit__` returned: the first node of the body.
        let mut exit_tests = FxHashMap::default();
        for (index, piece) in pieces.iter().enumerate() {
            let node_of = |instruction: usize| self.at(all[instruction].start);
            let last = &piece[piece.len() - 1];
            let (handler, jump) = (last.handler.map(node_of), last.jump.map(node_of));
            self.0[index].handler = handler;
            self.0[index].loop_exit = match piece[0].name {
                "FOR_ITER" => jump,
                "GET_ANEXT" => handler,
                _ => None,
            };
            if last.falls_through() && index + 1 < pieces.len() {
                self.link(index, index + 1, Edge::Plain);
            }
            if let Some((to, instruction)) = handler.zip(last.handler) {
                let first = *first_protected.entry(to).or_insert_with(|| {
                    exit_tests.extend(exit_test(&all[instruction..]).map(|test| (test, index)));
                    index
                });
                let ends_loop = pieces[to][0].name == "END_ASYNC_FOR";
                self.link(index, to, if ends_loop { Edge::EmptyLoop(first) } else { Edge::Raise });
            }
            let Some(to) = jump else { continue };
            let before = |node: usize| node.checked_sub(1).map_or(&[][..], |it| pieces[it]);
            if last.name == "FOR_ITER" {
                if !loop_is_never_empty(callees, before(index)) {
                    self.link(index, to, Edge::EmptyLoop(index));
                }
            } else if let Some(&body) = exit_tests.get(&last.start) {
                if !manager_never_suppresses(callees, before(body)) {
                    self.link(index, to, Edge::Suppress(body));
                }
            } else {
                self.link(index, to, Edge::Plain);
                // A loop that has run ends from here, so its head's own exit means zero passes.
                if let Some(exit) = self.0[to].loop_exit {
                    self.link(index, exit, Edge::Plain);
                }
            }
        }
    }

    fn link(&mut self, from: usize, to: usize, edge: Edge) {
        self.0[from].successors.push(to);
        self.0[to].predecessors.push((from, edge));
    }

    fn add_accesses(&mut self, code: Code, pieces: &[&[Instruction]]) {
        let count = if code.is_function() { 0 } else { code.names().len() };
        let names: FxHashMap<Rc<str>, Place> =
            (0..count).map(|index| (code.name_text(index), Place::Name(index))).collect();
        let mut last_writer = FxHashMap::default();
        for (index, (node, piece)) in self.0.iter_mut().zip(pieces).enumerate() {
            for (offset, instruction) in piece.iter().enumerate() {
                let mut found = accesses(instruction);
                let lookup = code.lookup_at(&piece[offset..]);
                let mut reads_all = lookup.is_some_and(|it| count > 0 || it != Lookup::Globals);
                // At module level, a comprehension reads the module's names as globals.
                if let Some(nested) = code.loaded_by(instruction).filter(|_| count > 0) {
                    nested.each_scope(|_, runs, globals| {
                        let read = globals.iter().filter(|_| runs != Runs::WhenCalled);
                        reads_all |= read.clone().any(|it| &**it == ANY_NAME);
                        found.extend(read.filter_map(|it| Some((*names.get(it)?, Access::Read))));
                    });
                }
                if reads_all {
                    let all = (0..code.slots()).map(Place::Slot).chain(names.values().copied());
                    found.extend(all.map(|place| (place, Access::Read)));
                }
                for (place, access) in found {
                    if access != Access::Read {
                        last_writer.insert(place, index);
                        node.writes.push((place, access));
                    } else if last_writer.get(&place) != Some(&index) {
                        node.reads.push((place, code.line_number(instruction.start)));
                    }
                }
            }
        }
    }
}

fn basic_blocks(all: &[Instruction]) -> Vec<&[Instruction]> {
    let mut is_target = vec![false; all.last().map_or(0, |last| last.end)];
    for target in all.iter().flat_map(|it| [it.jump, it.handler]).flatten() {
        is_target[all[target].start] = true;
    }
    let runs_on = |this: &Instruction, next: &Instruction| {
        this.falls_through()
            && this.jump.is_none()
            && this.handler == next.handler
            && !is_target[next.start]
            && next.name != "FOR_ITER"
    };
    all.chunk_by(runs_on).collect()
}

/// If the code is the handler of a `with`, the position of its branch on what `__exit__` returned.
fn exit_test(handler: &[Instruction]) -> Option<usize> {
    handler.get(1).filter(|it| it.name == "WITH_EXCEPT_START")?;
    handler.iter().find(|it| it.name.ends_with("IF_TRUE")).map(|test| test.start)
}
