//! The `with` statements of a code object, and the names that each one's body owns.

use std::cell::RefCell;
use std::iter;
use std::ops::Range;
use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::access::Place;
use super::callees::{Assumptions, Callees, Namespaces};
use super::carried::Analysis;
use super::helpers::Helpers;
use crate::cpython::bytecode::Instruction;
use crate::cpython::code::Code;

pub struct Local {
    pub place: Place,
    pub name: Rc<str>,
}

pub struct WithBlock {
    /// The instructions that call `__enter__`, or await `__aenter__`.
    pub entry: Range<usize>,
    body: Vec<Range<usize>>,
    /// The index of the statement around this one.
    parent: Option<usize>,
    index: usize,
}

/// All the `with` statements of a code object.
#[derive(Default)]
pub struct WithBlocks {
    /// In bytecode order.
    blocks: Vec<WithBlock>,
    /// Each position at which the innermost statement changes, with that statement's index.
    innermost: Vec<(usize, Option<usize>)>,
    findings: RefCell<Option<Findings>>,
}

/// What has been worked out so far, given what some of the code's names refer to.
struct Findings {
    assumptions: Assumptions,
    analysis: Analysis,
    helpers: Option<Helpers>,
    /// By statement.
    locals: Vec<Option<Vec<Local>>>,
}

impl<'py> Code<'py> {
    #[inline]
    pub fn with_blocks(self) -> Option<&'py WithBlocks> {
        self.analysis(|| WithBlocks::of(&self.bytecode()))
    }
}

impl WithBlocks {
    /// The body of a `with` is whatever its `__exit__` would be told the exceptions of.
    fn of(code: &[Instruction]) -> Self {
        let calls_exit = |handler: &usize| {
            code.get(handler + 1).is_some_and(|next| next.name == "WITH_EXCEPT_START")
        };
        let (mut all, mut by_handler, mut opening) = (Self::default(), FxHashMap::default(), 0);
        for instruction in code {
            let handlers = iter::successors(instruction.handler, |&handler| code[handler].handler);
            let handlers: Vec<_> = handlers.take(code.len()).filter(calls_exit).collect();
            let (units, mut parent) = (instruction.start..instruction.end, None);
            for handler in handlers.into_iter().rev() {
                let index = *by_handler.entry(handler).or_insert_with(|| {
                    let (entry, body, index) = (opening..units.start, Vec::new(), all.blocks.len());
                    all.blocks.push(WithBlock { entry, body, parent, index });
                    index
                });
                let body = &mut all.blocks[index].body;
                match body.last_mut() {
                    Some(last) if last.end >= units.start => last.end = units.end,
                    _ => body.push(units.clone()),
                }
                parent = Some(index);
            }
            if all.innermost.last().and_then(|last| last.1) != parent {
                all.innermost.push((units.start, parent));
            }
            if matches!(instruction.name, "BEFORE_WITH" | "BEFORE_ASYNC_WITH" | "LOAD_SPECIAL") {
                opening = units.start;
            }
        }
        all
    }

    /// The index of the statement that is being entered at a position.
    #[inline]
    pub fn entered_at(&self, position: usize) -> Option<usize> {
        let index = self.blocks.partition_point(|block| block.entry.end <= position);
        self.blocks.get(index).filter(|block| block.entry.start <= position).map(|_| index)
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&WithBlock> {
        self.blocks.get(index)
    }

    /// The statements that are open or being entered at a position, innermost first.
    pub fn around(&self, position: usize) -> impl Iterator<Item = &WithBlock> {
        let changes = self.innermost.partition_point(|&(start, _)| start <= position);
        let first = self.entered_at(position).or_else(|| self.innermost[..changes].last()?.1);
        iter::successors(first, |&index| self.blocks[index].parent).map(|index| &self.blocks[index])
    }

    /// Visits the names that the body assigns, and that nothing reads before it assigns them again.
    /// `visit` must run no Python code.
    #[inline]
    pub fn each_local<'py>(
        &self,
        code: Code<'py>,
        block: &WithBlock,
        namespaces: Namespaces<'_, 'py>,
        visit: impl FnMut(&Local),
    ) {
        let mut findings = self.findings.borrow_mut();
        findings.take_if(|found| !found.assumptions.hold(code, namespaces));
        let Findings { assumptions, analysis, helpers, locals } =
            findings.get_or_insert_with(|| Findings::new(code, namespaces, self.blocks.len()));
        let locals = locals[block.index].get_or_insert_with(|| block.locals(code, analysis));
        match namespaces {
            // A module's names are its functions' globals too.
            [Some(names), Some(globals)] if names.is(globals) && !locals.is_empty() => {
                let callees = Callees { code, namespaces, assumptions };
                let helpers = helpers.get_or_insert_with(|| Helpers::of(callees));
                helpers.refresh(globals);
                locals.iter().filter(|local| !helpers.read(&local.name)).for_each(visit);
            }
            _ => locals.iter().for_each(visit),
        }
    }
}

impl Findings {
    #[cold]
    fn new<'py>(code: Code<'py>, namespaces: Namespaces<'_, 'py>, blocks: usize) -> Self {
        let assumptions = Assumptions::for_code(code);
        let analysis = Analysis::of(Callees { code, namespaces, assumptions: &assumptions });
        let locals = iter::repeat_with(|| None).take(blocks).collect();
        Self { assumptions, analysis, helpers: None, locals }
    }
}

impl WithBlock {
    #[inline]
    pub fn contains(&self, position: usize) -> bool {
        let index = self.body.partition_point(|range| range.end <= position);
        self.body.get(index).is_some_and(|range| range.start <= position)
    }

    #[cold]
    fn locals(&self, code: Code, analysis: &Analysis) -> Vec<Local> {
        let describe = |place| match place {
            Place::Slot(slot) => Local { place, name: code.slot_name(slot) },
            Place::Name(index) => Local { place, name: code.name_text(index) },
        };
        analysis.locals(code, &self.body).into_iter().map(describe).collect()
    }
}
