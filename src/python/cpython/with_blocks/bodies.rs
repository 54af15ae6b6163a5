//! The `with` statements of a code object, and the names that each one's body owns.

use std::cell::OnceCell;
use std::iter;
use std::ops::Range;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use rustc_hash::FxHashMap;

use super::access::Place;
use super::carried::Analysis;
use super::helpers::Helpers;
use crate::python::cpython::bytecode::Bytecode;
use crate::python::cpython::code::Code;

pub(crate) struct Local {
    pub(crate) place: Place,
    pub(crate) name: Rc<str>,
    /// If the code is a module's, then a function or generator written in it reads the name.
    has_reader: bool,
}

pub(crate) struct WithBlock {
    /// The instructions that call `__enter__`, or await `__aenter__`.
    pub(crate) entry: Range<usize>,
    body: Vec<Range<usize>>,
    /// The index of the statement around this one.
    parent: Option<usize>,
    locals: OnceCell<Vec<Local>>,
}

/// All the `with` statements of a code object.
#[derive(Default)]
pub(crate) struct WithBlocks {
    /// In bytecode order.
    blocks: Vec<WithBlock>,
    /// Each position at which the innermost statement changes, with that statement's index.
    innermost: Vec<(usize, Option<usize>)>,
    analysis: OnceCell<Analysis>,
    helpers: OnceCell<Helpers>,
}

impl<'py> Code<'py> {
    #[inline]
    pub(crate) fn with_blocks(self) -> Option<&'py WithBlocks> {
        self.analysis(|| WithBlocks::of(&self.bytecode()))
    }
}

impl WithBlocks {
    /// The body of a `with` is whatever its `__exit__` would be told the exceptions of.
    fn of(Bytecode(code): &Bytecode) -> Self {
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
                    let (entry, body, locals) = (opening..units.start, Vec::new(), OnceCell::new());
                    all.blocks.push(WithBlock { entry, body, parent, locals });
                    all.blocks.len() - 1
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
    pub(crate) fn entered_at(&self, position: usize) -> Option<usize> {
        let index = self.blocks.partition_point(|block| block.entry.end <= position);
        self.blocks.get(index).filter(|block| block.entry.start <= position).map(|_| index)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&WithBlock> {
        self.blocks.get(index)
    }

    /// The statements that are open or being entered at a position, innermost first.
    pub(crate) fn around(&self, position: usize) -> impl Iterator<Item = &WithBlock> {
        let changes = self.innermost.partition_point(|&(start, _)| start <= position);
        let first = self.entered_at(position).or_else(|| self.innermost[..changes].last()?.1);
        iter::successors(first, |&index| self.blocks[index].parent).map(|index| &self.blocks[index])
    }

    /// The names that the body assigns, and that nothing reads before it assigns them again.
    /// `globals` is given where those names are a module's, which its functions can read too.
    #[inline]
    pub(crate) fn locals<'a>(
        &'a self,
        code: Code,
        block: &'a WithBlock,
        globals: Option<&Bound<'_, PyDict>>,
    ) -> impl Iterator<Item = &'a Local> + use<'a> {
        let locals = block.locals.get_or_init(|| self.find_locals(code, block));
        let helpers = globals.filter(|_| !locals.is_empty()).map(|globals| {
            self.helpers(code).refresh(globals);
            self.helpers(code)
        });
        locals.iter().filter(move |local| {
            helpers.is_none_or(|it| !local.has_reader && !it.other_code_reads(&local.name))
        })
    }

    #[cold]
    fn find_locals(&self, code: Code, block: &WithBlock) -> Vec<Local> {
        let describe = |place| match place {
            Place::Slot(slot) => Local { place, name: code.slot_name(slot), has_reader: false },
            Place::Name(index) => {
                let name = code.name_text(index);
                let has_reader = self.helpers(code).own_code_reads(&name);
                Local { place, name, has_reader }
            }
        };
        let analysis = self.analysis.get_or_init(|| Analysis::of(code));
        analysis.locals(code, &block.body).into_iter().map(describe).collect()
    }

    fn helpers(&self, code: Code) -> &Helpers {
        self.helpers.get_or_init(|| Helpers::of(code))
    }
}

impl WithBlock {
    #[inline]
    pub(crate) fn contains(&self, position: usize) -> bool {
        let index = self.body.partition_point(|range| range.end <= position);
        self.body.get(index).is_some_and(|range| range.start <= position)
    }
}
