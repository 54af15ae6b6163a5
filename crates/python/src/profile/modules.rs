//! Names modules as `named_modules` does.
//!
//! The allocator knows the running module only by its address. It hands out a blank name, which the
//! same thread fills in when it next makes a tensor, and so has the GIL.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{mem, slice};

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyType, PyWeakrefReference};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use torcharena_core::profile::ModuleName;

use super::wrappers::{Call, call_in};
use crate::cpython::{self, Gil, ThisThread, address};
use crate::host::host;
use crate::reach::{attribute_dict, training};

pub(super) type Named<'py> = (Bound<'py, PyAny>, ModuleName);

/// By address.
static NAMES: Gil<FxHashMap<usize, (Py<PyWeakrefReference>, ModuleName)>> =
    Gil::new(FxHashMap::with_hasher(FxBuildHasher));
/// Changes whenever an address may have come to mean another name.
static VERSION: AtomicU64 = AtomicU64::new(0);

/// One thread's copy of the names that it has needed.
#[derive(Default)]
struct Copies {
    version: u64,
    by_address: FxHashMap<usize, ModuleName>,
    blanks: Vec<(usize, ModuleName)>,
}

thread_local! {
    static COPIES: RefCell<Copies> = RefCell::default();
}

/// Set in a forked child that only `torcharena run` is profiling. A scan of the heap would have it
/// copy every page that it shares with its parent.
pub(super) static SPARES_THE_HEAP: AtomicBool = AtomicBool::new(false);

pub(super) fn instances<'py>(py: Python<'py>, class: &Py<PyType>) -> Vec<Bound<'py, PyAny>> {
    match SPARES_THE_HEAP.load(Relaxed) {
        true => training::known_instances(py, slice::from_ref(class)),
        false => training::instances(py, slice::from_ref(class)).unwrap_or_default(),
    }
}

/// It needs no GIL.
pub(super) fn name_of(module: usize) -> Option<ModuleName> {
    with_copies(|copies| {
        let version = VERSION.load(Relaxed);
        if mem::replace(&mut copies.version, version) != version {
            copies.by_address.clear();
        }
        let blank = || {
            copies.blanks.push((module, ModuleName::default()));
            copies.blanks[copies.blanks.len() - 1].1.clone()
        };
        copies.by_address.entry(module).or_insert_with(blank).clone()
    })
}

/// Fills in this thread's blank names. Returns every module, if they all had to be named anew.
pub(super) fn fill_blanks(py: Python<'_>) -> Option<Vec<Named<'_>>> {
    let mut everything = None;
    for (module, blank) in with_copies(|copies| mem::take(&mut copies.blanks))? {
        let look_up = || match known(py, module) {
            Some(name) if name.get().is_some() => Some(name),
            nameless => name_temporary(py, module).or(nameless),
        };
        let mut name = look_up();
        if name.is_none() && everything.is_none() {
            everything = Some(name_all(py));
            name = look_up();
        }
        // Otherwise each of its allocations would have all modules named again.
        let name = name.or_else(|| SPARES_THE_HEAP.load(Relaxed).then(|| blank.clone()));
        name.as_ref().inspect(|name| blank.set_like(name));
        with_copies(|copies| match name {
            Some(name) => copies.by_address.insert(module, name),
            None => copies.by_address.remove(&module),
        });
    }
    everything
}

/// Every live module. One that is inside no other has the empty name.
pub(super) fn name_all(py: Python<'_>) -> Vec<Named<'_>> {
    let all = instances(py, &host(py).module);
    let inner: FxHashSet<_> = all.iter().flat_map(children).map(|it| address(&it.1)).collect();
    let (inner, roots): (Vec<_>, _) = all.into_iter().partition(|it| inner.contains(&address(it)));
    let mut trees: Vec<_> = roots.into_iter().map(descendants).collect();
    // A slice of a `Sequential` is a root too, and must not rename the model's layers.
    trees.sort_by_key(|tree| Reverse(tree.len()));
    // Modules that contain each other have no root.
    let rootless = inner.into_iter().map(|module| (module, String::new()));

    let mut old = mem::take(&mut *NAMES.write(py));
    let (mut names, mut named) = (FxHashMap::default(), Vec::new());
    for (module, text) in trees.into_iter().flatten().chain(rootless) {
        if names.contains_key(&address(&module)) {
            continue;
        }
        let same = old.remove(&address(&module)).filter(|(weak, name)| {
            weak.bind(py).upgrade().is_some() && name.get().unwrap_or_default() == text
        });
        if let Some(entry) = same.or_else(|| Some((watch(&module)?, ModuleName::new(&text)))) {
            named.push((module.clone(), entry.1.clone()));
            names.insert(address(&module), entry);
        }
    }
    *NAMES.write(py) = names;
    VERSION.fetch_add(1, Relaxed);
    named
}

fn with_copies<R>(work: impl FnOnce(&mut Copies) -> R) -> Option<R> {
    COPIES.try_with(|copies| Some(work(&mut *copies.try_borrow_mut().ok()?))).ok()?
}

fn known(py: Python<'_>, module: usize) -> Option<ModuleName> {
    let names = NAMES.read(py);
    let (weak, name) = names.get(&module)?;
    weak.bind(py).upgrade().map(|_| name.clone())
}

/// `nn.ReLU()(x)` in a `forward` makes a module for each call. It gets its caller's name, which
/// spares a search of all modules.
fn name_temporary(py: Python<'_>, module: usize) -> Option<ModuleName> {
    let mut running = ThisThread::attached(py).frames().filter_map(|frame| match call_in(frame)? {
        Call::Module(address) => Some(address),
        Call::OptimizerStep | Call::Load => None,
    });
    running.find(|&address| address == module)?;
    let name = known(py, running.next()?)?;
    // SAFETY: one of this thread's frames holds it.
    let object = unsafe { cpython::revive(py, module) }?;
    let is_empty = |name| attribute_dict(&object, name).is_some_and(|it| it.is_empty());
    let weak = (is_empty("_modules") && is_empty("_parameters")).then(|| watch(&object))??;
    let mut names = NAMES.write(py);
    if names.len() == names.capacity() {
        names.retain(|_, (weak, _)| weak.bind(py).upgrade().is_some());
        let room = names.len();
        names.reserve(room);
    }
    names.insert(module, (weak, name.clone()));
    Some(name)
}

/// A weak reference that tells the threads when the address is free for another module.
fn watch(module: &Bound<'_, PyAny>) -> Option<Py<PyWeakrefReference>> {
    #[pyfunction]
    fn module_has_died(_weak: &Bound<'_, PyAny>) {
        VERSION.fetch_add(1, Relaxed);
    }

    let callback = wrap_pyfunction!(module_has_died, module.py()).ok()?;
    PyWeakrefReference::new_with(module, callback).ok().map(Bound::unbind)
}

fn children<'py>(module: &Bound<'py, PyAny>) -> Vec<(Bound<'py, PyString>, Bound<'py, PyAny>)> {
    let entries =
        attribute_dict(module, "_modules").into_iter().flat_map(Bound::<PyDict>::into_iter);
    let modules = entries.filter(|(_, child)| cpython::is_a(child, &host(module.py()).module));
    modules.filter_map(|(name, child)| Some((name.cast_into().ok()?, child))).collect()
}

/// Depth first, so that a shared module has its first name.
fn descendants(root: Bound<'_, PyAny>) -> Vec<(Bound<'_, PyAny>, String)> {
    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    let mut work = vec![(root, String::new())];
    while let Some((module, path)) = work.pop() {
        if seen.insert(address(&module)) {
            let dot = if path.is_empty() { "" } else { "." };
            for (name, child) in children(&module).into_iter().rev() {
                work.push(match &*name.to_string_lossy() {
                    // `torch.compile` wraps a module, which keeps the name that its user knows.
                    "_orig_mod" => (child, path.clone()),
                    name => (child, format!("{path}{dot}{name}")),
                });
            }
            found.push((module, path));
        }
    }
    found
}
