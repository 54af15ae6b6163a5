//! Counts the references that a block's locals hold. Undercounting is safe: the tensor escapes.

use std::rc::Rc;

use pyo3::ffi;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use crate::python::block::statement::Ending;
use crate::python::cpython::Place;
use crate::python::cpython::gil::{address, each_referent, has_flag, is_a, reference_count};
use crate::python::host::host;
use crate::python::tracking::arena::Arena;
use crate::python::tracking::births::{BIRTHS, Births};

/// A member of the arena that the locals refer to.
pub(crate) struct Counted<'py> {
    pub(crate) object: Bound<'py, PyAny>,
    /// The variable through which it was found.
    pub(crate) name: &'static str,
    serial: u64,
    references: usize,
}

impl Counted<'_> {
    /// Whether there are no references but those counted, our own, and `excused` others.
    pub(crate) fn is_the_blocks(&self, excused: usize) -> bool {
        reference_count(&self.object) == self.references + 1 + excused
    }
}

struct Walk<'a, 'py> {
    arena: &'a Rc<Arena>,
    births: &'a Births,
    /// On the value stack without a reference count to show for it: a value being returned.
    borrowed: Vec<usize>,
    containers: FxHashMap<usize, usize>,
    to_enter: Vec<(Bound<'py, PyAny>, &'static str)>,
    places: FxHashMap<usize, usize>,
    counted: Vec<Counted<'py>>,
}

/// Returns the members that the locals refer to, newest first. Runs no Python code.
pub(crate) fn count<'py>(
    py: Python<'py>,
    arena: &Rc<Arena>,
    endings: &[Ending<'py>],
) -> Vec<Counted<'py>> {
    let births = BIRTHS.read(py);
    let mut walk = Walk {
        arena,
        births: &births,
        borrowed: endings.iter().flat_map(|it| it.frame.borrowed_operands(it.code)).collect(),
        containers: FxHashMap::default(),
        to_enter: Vec::new(),
        places: FxHashMap::default(),
        counted: Vec::new(),
    };
    for &Ending { frame, code, block } in endings {
        let names = frame.names(py);
        for local in block.locals(code) {
            let object = match local.place {
                Place::Slot(slot) => frame
                    .variable(py, slot)
                    .filter(|slot| !slot.borrowed)
                    .map(|slot| slot.object.to_owned()),
                Place::Name(name) => names
                    .zip(code.name(name))
                    .and_then(|(names, name)| names.get_item(name).ok()?),
            };
            object.inspect(|object| walk.count(object, local.name, 1));
        }
        if let Some(snapshot) = names.filter(|_| code.is_function()) {
            walk.count(&snapshot, "", 0);
        }
    }
    while let Some((container, name)) = walk.to_enter.pop() {
        each_referent(&container, |item| walk.count(item, name, 0));
    }
    walk.counted.sort_unstable_by_key(|counted| std::cmp::Reverse(counted.serial));
    walk.counted
}

impl<'py> Walk<'_, 'py> {
    /// Counts one reference. The caller holds `temporary` more of its own.
    fn count(&mut self, object: &Bound<'py, PyAny>, name: &'static str, temporary: usize) {
        let address = address(object);
        if !has_flag(object, ffi::Py_TPFLAGS_HAVE_GC) || self.borrowed.contains(&address) {
            return;
        }
        if let Some(record) = self.births.get(address) {
            if record.belongs_to(self.arena) {
                let place = *self.places.entry(address).or_insert_with(|| {
                    let (object, serial) = (object.clone(), record.serial);
                    self.counted.push(Counted { object, name, serial, references: 0 });
                    self.counted.len() - 1
                });
                self.counted[place].references += 1;
            }
        } else if is_container(object) {
            // Entering only what is wholly the block's keeps the walk out of everyone else's data.
            let references = reference_count(object) - temporary;
            let is_whole = references == 1 || {
                let counted = self.containers.entry(address).or_default();
                *counted += 1;
                *counted == references
            };
            if is_whole {
                self.to_enter.push((object.clone(), name));
            }
        }
    }
}

/// A cell counts too: it is the block's unless a closure that outlives the block shares it.
pub(crate) fn is_container(object: &Bound<'_, PyAny>) -> bool {
    let builtin = ffi::Py_TPFLAGS_LIST_SUBCLASS
        | ffi::Py_TPFLAGS_TUPLE_SUBCLASS
        | ffi::Py_TPFLAGS_DICT_SUBCLASS;
    // SAFETY: the object is alive.
    let is_set_or_cell = || unsafe {
        ffi::PyAnySet_Check(object.as_ptr()) | ffi::PyCell_Check(object.as_ptr()) != 0
    };
    has_flag(object, builtin) || is_set_or_cell() || is_a(object, &host(object.py()).deque)
}
