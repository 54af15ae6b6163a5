//! Counts the references that a block's locals hold. Undercounting is safe: the tensor escapes.

use std::rc::Rc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::statement::Ending;
use crate::arenas::{Arena, BIRTHS, Births};
use crate::cpython::{
    Place, address, each_referent, has_finalizer, has_weak_references, is_of_collected_class,
    reference_count,
};
use crate::host::is_container;

/// A member of the arena that the locals refer to.
pub(super) struct Counted<'py> {
    pub(super) object: Bound<'py, PyAny>,
    /// The variable through which it was found.
    pub(super) name: Option<Rc<str>>,
    serial: u64,
    references: usize,
}

impl Counted<'_> {
    /// Whether there are no references but those counted, our own, and `excused` others.
    pub(super) fn has_no_other_references(&self, excused: usize) -> bool {
        reference_count(&self.object) == self.references + 1 + excused
    }
}

struct Walk<'a, 'py> {
    arena: &'a Rc<Arena>,
    births: &'a Births,
    /// On the value stack without a reference count to show for it: a value being returned.
    borrowed: Vec<usize>,
    containers: FxHashMap<usize, usize>,
    to_enter: Vec<(Bound<'py, PyAny>, Option<Rc<str>>)>,
    places: FxHashMap<usize, usize>,
    counted: Vec<Counted<'py>>,
}

/// Returns the members that the locals refer to, newest first. Runs no Python code.
pub(super) fn count<'py>(
    py: Python<'py>,
    arena: &Rc<Arena>,
    endings: &[Ending<'py>],
) -> Vec<Counted<'py>> {
    let births = BIRTHS.read(py);
    let mut walk = Walk {
        arena,
        births: &births,
        borrowed: endings.iter().flat_map(|it| it.frame.borrowed_operands(py)).collect(),
        containers: FxHashMap::default(),
        to_enter: Vec::new(),
        places: FxHashMap::default(),
        counted: Vec::new(),
    };
    for &Ending { frame, code, blocks, block } in endings {
        let names = frame.names(py);
        let (own, globals) = (names.filter(|_| !code.is_function()), frame.globals(py));
        blocks.each_local(code, block, [own.as_deref(), globals.as_deref()], |local| {
            let object = match local.place {
                Place::Slot(slot) => frame
                    .variable(py, slot)
                    .filter(|slot| !slot.is_borrowed)
                    .map(|slot| slot.object),
                Place::Name(name) => names
                    .zip(code.name(name))
                    .and_then(|(names, name)| names.get_item(name).ok()?),
            };
            object.inspect(|object| walk.count(object, Some(&local.name), 1));
        });
        if let Some(snapshot) = names.filter(|_| code.is_function()) {
            walk.count(&snapshot, None, 0);
        }
    }
    while let Some((container, name)) = walk.to_enter.pop() {
        each_referent(&container, |item| walk.count(item, name.as_ref(), 0));
    }
    walk.counted.sort_unstable_by_key(|counted| std::cmp::Reverse(counted.serial));
    walk.counted
}

impl<'py> Walk<'_, 'py> {
    /// Counts one reference. The caller holds `temporary` more of its own.
    fn count(&mut self, object: &Bound<'py, PyAny>, name: Option<&Rc<str>>, temporary: usize) {
        let address = address(object);
        if !is_of_collected_class(object) || self.borrowed.contains(&address) {
            return;
        }
        if let Some(record) = self.births.get(address) {
            if record.belongs_to(self.arena) {
                let place = *self.places.entry(address).or_insert_with(|| {
                    let (object, name, serial) = (object.clone(), name.cloned(), record.serial);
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
            // A finalizer or a weak reference would see the items after the block.
            if is_whole && !has_finalizer(object) && !has_weak_references(object) {
                self.to_enter.push((object.clone(), name.cloned()));
            }
        }
    }
}
