//! The `with` statements of a code object, and the names that each one's body owns.

use std::cell::OnceCell;
use std::iter;
use std::ops::Range;
use std::rc::Rc;

use super::bytecode::{Bytecode, Instruction};
use super::code::Code;

/// Where a variable lives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Slot(usize),
    /// In the namespace of a module or class, by its index in `co_names`.
    Name(usize),
}

pub(crate) struct Local {
    pub(crate) place: Place,
    pub(crate) name: Rc<str>,
}

pub(crate) struct WithBlock {
    /// The instructions that call `__enter__`, or await `__aenter__`.
    pub(crate) entry: Range<usize>,
    body: Vec<Range<usize>>,
    locals: OnceCell<Vec<Local>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

impl<'py> Code<'py> {
    /// In the order in which they open.
    #[inline]
    pub(crate) fn with_blocks(self) -> &'py [WithBlock] {
        self.analysis(|| WithBlock::all_in(&self.bytecode())).map_or(&[], Vec::as_slice)
    }
}

impl WithBlock {
    /// The body of a `with` is whatever its `__exit__` would be told the exceptions of.
    fn all_in(Bytecode(code): &Bytecode) -> Vec<Self> {
        let calls_exit = |handler: &usize| {
            code.get(handler + 1).is_some_and(|next| next.name == "WITH_EXCEPT_START")
        };
        let mut found: Vec<(usize, Self)> = Vec::new();
        for (index, instruction) in code.iter().enumerate() {
            let handlers = iter::successors(instruction.handler, |&handler| code[handler].handler);
            for handler in handlers.take(code.len()).filter(calls_exit) {
                let units = instruction.start..instruction.end;
                match found.iter_mut().rfind(|(known, _)| *known == handler) {
                    Some((_, block)) => match block.body.last_mut() {
                        Some(last) if last.end >= units.start => last.end = units.end,
                        _ => block.body.push(units),
                    },
                    None => {
                        let opens = |instruction: &&Instruction| {
                            let names = ["BEFORE_WITH", "BEFORE_ASYNC_WITH", "LOAD_SPECIAL"];
                            names.contains(&instruction.name)
                        };
                        let opening = code[..index].iter().rfind(opens);
                        let entry = opening.map_or(units.start, |op| op.start)..units.start;
                        found.push((
                            handler,
                            Self { entry, body: vec![units], locals: OnceCell::new() },
                        ));
                    }
                }
            }
        }
        found.into_iter().map(|(_, block)| block).collect()
    }

    pub(crate) fn contains(&self, position: usize) -> bool {
        self.body.iter().any(|range| range.contains(&position))
    }

    /// The names that the body assigns before it reads them.
    pub(crate) fn locals(&self, code: Code) -> &[Local] {
        self.locals.get_or_init(|| {
            let Bytecode(all) = code.bytecode();
            let inside = |instruction: &Instruction| match self.contains(instruction.start) {
                true => accesses(code, instruction),
                false => Vec::new(),
            };
            let uses: Vec<_> = all.iter().map(inside).collect();
            let start = all.partition_point(|instruction| instruction.start < self.entry.end);
            let (mut seen, mut locals) = (Vec::new(), Vec::new());
            for &(place, access) in uses.iter().flatten() {
                if seen.contains(&place) {
                    continue;
                }
                seen.push(place);
                if access == Access::Write && !may_read_first(&all, &uses, start, place) {
                    match place {
                        Place::Slot(slot) if code.is_nonlocal(slot) => {}
                        Place::Slot(slot) => {
                            locals.push(Local { place, name: code.slot_name(slot) })
                        }
                        Place::Name(name) => {
                            locals.push(Local { place, name: code.name_text(name) })
                        }
                    }
                }
            }
            locals
        })
    }
}

/// Whether a branch can skip the assignment, as in `if first: h = init()` before `h = rnn(x, h)`.
/// A `for` loop is taken to run at least once, and nothing is taken to raise.
fn may_read_first(
    code: &[Instruction],
    uses: &[Vec<(Place, Access)>],
    start: usize,
    place: Place,
) -> bool {
    let mut visited = vec![false; code.len()];
    let mut work = vec![start];
    while let Some(index) = work.pop() {
        let Some(instruction) = code.get(index) else { continue };
        if std::mem::replace(&mut visited[index], true) {
            continue;
        }
        match uses[index].iter().find(|(used, _)| *used == place) {
            Some((_, Access::Read)) => return true,
            Some((_, Access::Write)) => continue,
            None => {}
        }
        work.extend(instruction.falls_through().then_some(index + 1));
        match instruction.jump {
            Some(_) if instruction.name == "FOR_ITER" => {}
            Some(to) if to <= index && code[to].name == "FOR_ITER" => work.extend(code[to].jump),
            jump => work.extend(jump),
        }
    }
    false
}

fn accesses(code: Code, instruction: &Instruction) -> Vec<(Place, Access)> {
    use Access::{Read, Write};
    let argument = instruction.argument;
    let pair = |a, b| vec![(Place::Slot(argument >> 4), a), (Place::Slot(argument & 15), b)];
    match instruction.name {
        "STORE_FAST" | "STORE_DEREF" => vec![(Place::Slot(argument), Write)],
        // LOAD_FAST_AND_CLEAR saves the outer value of an inlined comprehension's variable.
        "LOAD_FAST"
        | "LOAD_FAST_CHECK"
        | "LOAD_FAST_BORROW"
        | "LOAD_FAST_AND_CLEAR"
        | "LOAD_DEREF"
        | "LOAD_CLOSURE" => vec![(Place::Slot(argument), Read)],
        "LOAD_FAST_LOAD_FAST" | "LOAD_FAST_BORROW_LOAD_FAST_BORROW" => pair(Read, Read),
        "STORE_FAST_LOAD_FAST" => pair(Write, Read),
        "STORE_FAST_STORE_FAST" => pair(Write, Write),
        "STORE_NAME" => vec![(Place::Name(argument), Write)],
        "LOAD_NAME" => vec![(Place::Name(argument), Read)],
        // At module level, a comprehension or lambda reads the block's names as globals.
        "LOAD_CONST" if !code.is_function() => {
            let read = code.nested(argument).map(globals_read).unwrap_or_default();
            let names = (0..).take_while(|&index| !read.is_empty() && code.name(index).is_some());
            let shared = names.filter(|&index| read.contains(&code.name_text(index)));
            shared.map(|index| (Place::Name(index), Read)).collect()
        }
        _ => Vec::new(),
    }
}

fn globals_read(code: Code) -> Vec<Rc<str>> {
    let names = |instruction: &Instruction| match instruction.name {
        "LOAD_GLOBAL" => vec![code.name_text(instruction.argument >> 1)],
        "LOAD_NAME" => vec![code.name_text(instruction.argument)],
        "LOAD_CONST" => code.nested(instruction.argument).map(globals_read).unwrap_or_default(),
        _ => Vec::new(),
    };
    code.bytecode().0.iter().flat_map(names).collect()
}
