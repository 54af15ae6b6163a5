//! The variables that an instruction reads and writes, and the globals that nested code reads.

use std::rc::Rc;

use crate::cpython::bytecode::Instruction;
use crate::cpython::code::Code;

/// Where a variable lives.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Slot(usize),
    /// In the namespace of a module or class, by its index in `co_names`.
    Name(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Access {
    Read,
    Write,
    Delete,
}

pub(super) fn accesses(instruction: &Instruction) -> Vec<(Place, Access)> {
    use Access::{Delete, Read, Write};
    let argument = instruction.argument;
    let pair = |a, b| vec![(Place::Slot(argument >> 4), a), (Place::Slot(argument & 15), b)];
    match instruction.name {
        "STORE_FAST" | "STORE_DEREF" => vec![(Place::Slot(argument), Write)],
        "DELETE_FAST" | "DELETE_DEREF" => vec![(Place::Slot(argument), Delete)],
        // LOAD_FAST_AND_CLEAR saves the outer value of an inlined comprehension's variable.
        // As a read, it keeps the store that puts that value back from passing for an assignment.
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
        "DELETE_NAME" => vec![(Place::Name(argument), Delete)],
        "LOAD_NAME" => vec![(Place::Name(argument), Read)],
        _ => Vec::new(),
    }
}

/// When the code of a nested scope runs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Runs {
    /// A comprehension or a class body, where it is written.
    AtOnce,
    /// A generator expression, which is usually consumed where it is written.
    WhenIterated,
    WhenCalled,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lookup {
    Locals,
    Globals,
    Both,
}

/// Stands for every name, among the globals that a scope reads.
pub(super) const ANY_NAME: &str = "*";

impl Instruction {
    /// The index in `co_names` of the global name that it reads, if it reads one.
    pub(super) fn global_read(&self) -> Option<usize> {
        match self.name {
            "LOAD_GLOBAL" => Some(self.argument >> 1),
            "LOAD_NAME" | "LOAD_FROM_DICT_OR_GLOBALS" => Some(self.argument),
            _ => None,
        }
    }
}

impl<'py> Code<'py> {
    /// The code object that the instruction loads, if it loads one.
    pub(super) fn loaded_by(self, instruction: &Instruction) -> Option<Self> {
        (instruction.name == "LOAD_CONST").then(|| self.nested(instruction.argument))?
    }

    /// The global name that the instruction reads, if it reads one.
    pub(super) fn global_read_by(self, instruction: &Instruction) -> Option<Rc<str>> {
        instruction.global_read().map(|name| self.name_text(name))
    }

    /// The index in `co_names` of the attribute that the instruction loads.
    pub(super) fn attribute_read_by(self, load: &Instruction) -> usize {
        load.argument >> usize::from(self.py().version_info() >= (3, 12))
    }

    /// Which variables the first of these instructions may go on to read by their names, as text.
    /// A wrong guess only keeps a tensor until its name is reused.
    pub(super) fn lookup_at(self, from_here: &[Instruction]) -> Option<Lookup> {
        let (first, rest) = from_here.split_first()?;
        let name = match first.name {
            "LOAD_ATTR" => self.name_text(self.attribute_read_by(first)),
            _ => self.global_read_by(first)?,
        };
        let call = rest.iter().find(|it| !matches!(it.name, "PUSH_NULL" | "PRECALL"));
        let has_no_argument = call.is_some_and(|it| it.name == "CALL" && it.argument == 0);
        match (&*name, first.name == "LOAD_ATTR") {
            ("globals", false) | ("f_globals", true) => Some(Lookup::Globals),
            ("locals", false) | ("f_locals", true) => Some(Lookup::Locals),
            ("vars", false) if has_no_argument => Some(Lookup::Locals),
            ("eval" | "exec", false) => Some(Lookup::Both),
            _ => None,
        }
    }

    /// Visits this scope and each one nested in it, with the global names that it reads.
    pub(super) fn each_scope(self, mut visit: impl FnMut(Self, Runs, Vec<Rc<str>>)) {
        let mut work = vec![(self, Runs::AtOnce)];
        while let Some((code, outer)) = work.pop() {
            let runs = outer.max(match code.function() {
                "<listcomp>" | "<setcomp>" | "<dictcomp>" => Runs::AtOnce,
                "<genexpr>" => Runs::WhenIterated,
                _ if code.is_function() => Runs::WhenCalled,
                _ => Runs::AtOnce,
            });
            let all = code.bytecode();
            work.extend(all.iter().filter_map(|it| Some((code.loaded_by(it)?, runs))));
            let mut read: Vec<_> = all.iter().filter_map(|it| code.global_read_by(it)).collect();
            let mut lookups = (0..all.len()).filter_map(|index| code.lookup_at(&all[index..]));
            read.extend(lookups.any(|it| it != Lookup::Locals).then(|| ANY_NAME.into()));
            visit(code, runs, read);
        }
    }
}
