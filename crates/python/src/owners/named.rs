//! Counts the references to tensors and modules that this thread's variables hold: directly, or
//! through lists, tuples, dictionaries and attributes that nothing else refers to.
//!
//! Such a reference is no other handle's and no cache's. A program may close thousands of models
//! whose parts are in one list, so a walk remembers where it found each. That is only a hint: it is
//! followed afresh each time, and a stale one counts for nothing.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFunction, PyType};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use torcharena_core::thresholds::{
    DEEPEST_NAME_SEARCH, NAME_SEARCH_ALLOWANCE, NAME_SEARCH_ALLOWANCE_PER_CLOSE,
};

use crate::cpython::{
    Gil, Origin, ThisThread, address, instance_dict, is_a, nth_item, reference_count,
};
use crate::host::host;

/// By the address of a tensor or a module.
#[derive(Default)]
pub(super) struct Names<'py> {
    /// Those from the variables of running functions, with no dictionary between: that may be a
    /// cache.
    pub(super) by_locals: FxHashMap<usize, usize>,
    /// Those, and the ones from the user's globals.
    pub(super) by_any: FxHashMap<usize, usize>,
    /// Those that lay on the way.
    pub(super) optimizers: Vec<Bound<'py, PyAny>>,
}

/// The address of a variable's value, then the position of each item in the one before it.
type Path = Box<[usize]>;

struct Hints {
    paths: FxHashMap<usize, Vec<Path>>,
    allowance: isize,
}

static HINTS: Gil<Hints> = Gil::new(Hints {
    paths: FxHashMap::with_hasher(FxBuildHasher),
    allowance: NAME_SEARCH_ALLOWANCE,
});

/// A variable's value.
struct Root<'py> {
    object: Bound<'py, PyAny>,
    locals: usize,
    globals: usize,
}

/// `wanted` has the number of references that each part has from outside its model. The collector
/// must be paused.
pub(super) fn count<'py>(py: Python<'py>, wanted: &FxHashMap<usize, usize>) -> Names<'py> {
    let (roots, hints) = (roots(py), &mut *HINTS.write(py));
    hints.allowance =
        (hints.allowance + NAME_SEARCH_ALLOWANCE_PER_CLOSE).min(NAME_SEARCH_ALLOWANCE);
    let names = hints.follow(&roots, wanted);
    if hints.allowance <= 0 || wanted.iter().all(|(part, all)| names.by_any.get(part) >= Some(all))
    {
        return names;
    }
    drop(names);
    hints.paths.clear();
    for (&address, root) in roots.iter().filter(|(_, root)| root.is_private()) {
        hints.walk(&root.object, &mut vec![address]);
    }
    hints.follow(&roots, wanted)
}

/// A search of all handles has had to do this much, which a walk might have saved.
pub(super) fn allow_for(py: Python<'_>, work: usize) {
    HINTS.write(py).allowance += work as isize;
}

pub(super) fn forget(py: Python<'_>) {
    *HINTS.write(py) = Hints { paths: FxHashMap::default(), allowance: NAME_SEARCH_ALLOWANCE };
}

impl Hints {
    fn walk(&mut self, container: &Bound<'_, PyAny>, path: &mut Vec<usize>) {
        let py = container.py();
        let mut next = 0;
        while let Some((position, item)) =
            item_from(container, next).filter(|_| path.len() <= DEEPEST_NAME_SEARCH)
        {
            (next, self.allowance) = (position + 1, self.allowance - 1);
            path.push(position);
            if is_a(&item, &host(py).tensor) || is_a(&item, &host(py).module) {
                self.paths.entry(address(&item)).or_default().push(path.as_slice().into());
            } else if is_private(&item) {
                self.walk(&item, path);
            }
            path.pop();
        }
    }

    fn follow<'py>(
        &self,
        roots: &FxHashMap<usize, Root<'py>>,
        wanted: &FxHashMap<usize, usize>,
    ) -> Names<'py> {
        let (mut names, mut optimizers) = (Names::default(), FxHashMap::default());
        for &part in wanted.keys() {
            let (mut locals, mut globals) =
                roots.get(&part).map_or((0, 0), |it| (it.locals, it.globals));
            for path in self.paths.get(&part).into_iter().flatten() {
                let Some(root) = roots.get(&path[0]).filter(|root| root.is_private()) else {
                    continue;
                };
                let Some(way) = retrace(&root.object, &path[1..], part) else { continue };
                let is_local =
                    root.globals == 0 && !way.iter().any(|it| it.is_instance_of::<PyDict>());
                *(if is_local { &mut locals } else { &mut globals }) += 1;
                let is_optimizer = |it: &Bound<PyAny>| is_a(it, &host(it.py()).optimizer);
                // By address until the end, since a reference of ours would make it look shared.
                let depth = way.iter().position(is_optimizer);
                optimizers.extend(depth.map(|depth| (address(&way[depth]), &path[..=depth])));
            }
            names.by_locals.insert(part, locals);
            names.by_any.insert(part, locals + globals);
        }
        let find = |(address, path): (usize, &[usize])| {
            retrace(&roots[&path[0]].object, &path[1..], address)?.pop()
        };
        names.optimizers = optimizers.into_iter().filter_map(find).collect();
        names
    }
}

/// The objects on the way from `root` to `end`, if the positions still lead there.
fn retrace<'py>(
    root: &Bound<'py, PyAny>,
    positions: &[usize],
    end: usize,
) -> Option<Vec<Bound<'py, PyAny>>> {
    let mut way = vec![root.clone()];
    for &position in positions {
        let container = way.last().filter(|container| way.len() == 1 || is_private(container))?;
        way.push(item_from(container, position).filter(|found| found.0 == position)?.1);
    }
    (address(way.last()?) == end).then_some(way)
}

/// The one item of an object that is no container is its `__dict__`.
fn item_from<'py>(
    container: &Bound<'py, PyAny>,
    position: usize,
) -> Option<(usize, Bound<'py, PyAny>)> {
    let host = host(container.py());
    let is_opaque = container.is_instance_of::<PyType>()
        || container.is_instance_of::<PyFunction>()
        || [&host.module, &host.tensor].into_iter().any(|class| is_a(container, class));
    let attributes = || instance_dict(container).filter(|_| position == 0 && !is_opaque);
    nth_item(container, position).or_else(|| attributes().map(|it| (0, it.into_any())))
}

/// For an item that its container and the caller each have a reference to.
fn is_private(item: &Bound<'_, PyAny>) -> bool {
    reference_count(item) == 2
}

impl Root<'_> {
    fn is_private(&self) -> bool {
        reference_count(&self.object) == self.locals + self.globals + 1
    }
}

/// A variable that a nested function shares is left out, since that function may be stored.
fn roots<'py>(py: Python<'py>) -> FxHashMap<usize, Root<'py>> {
    let (mut roots, mut namespaces) = (FxHashMap::default(), FxHashSet::default());
    let mut add = |object: Bound<'py, PyAny>, is_local: bool| {
        let root = roots.entry(address(&object)).or_insert(Root { object, locals: 0, globals: 0 });
        *(if is_local { &mut root.locals } else { &mut root.globals }) += 1;
    };
    for frame in ThisThread::attached(py).frames() {
        let Some(code) = frame.code(py) else { continue };
        let slots = (0..code.slots()).filter(|&slot| !code.is_cell(slot));
        let variables = slots.filter_map(|slot| frame.variable(py, slot));
        variables.filter(|it| !it.is_borrowed).for_each(|it| add(it.object, true));
        let globals = frame.globals(py).filter(|_| code.origin() == Origin::User);
        if let Some(globals) = globals.filter(|globals| namespaces.insert(address(globals))) {
            globals.iter().for_each(|(_, value)| add(value, false));
        }
    }
    roots
}
