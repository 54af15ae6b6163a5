//! Where a walk starts. The roots that give the most telling paths come first.

use std::cmp::Reverse;
use std::path::Path;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use rustc_hash::{FxHashMap, FxHashSet};
use torcharena_core::leaks::Line;

use super::autocast;
use super::steps::{attribute, type_name};
use super::walk::Walk;
use crate::arenas::BIRTHS;
use crate::cpython::{
    CollectorPaused, address, each_referent, exit_callbacks, is_a, reference_count, stack_values,
};
use crate::host::{self, Holder, Root, RootVariable, host};
use crate::reach::{self, Variable, globals_of_users_modules, named};

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// The variables of running functions, and the user's globals. It costs little.
    Variables,
    /// Also libraries, value stacks, `atexit`, and all else that the collector knows.
    Heap,
}

/// The variables that a walk starts from.
pub(super) struct Start<'py> {
    /// Those of running functions, then the globals of the user's modules.
    pub(super) variables: Vec<Variable<'py>>,
    /// They name only what the user's variables do not lead to.
    pub(super) spare_names: Option<Bound<'py, PyDict>>,
    /// Prefers the variable that lasts longest to the shortest path, so that a group keeps its
    /// name.
    pub(super) is_outermost_first: bool,
}

impl<'py> Start<'py> {
    pub(super) fn here(py: Python<'py>) -> PyResult<Self> {
        let mut variables = reach::variables(py)?;
        let known: FxHashSet<_> = variables.iter().filter_map(|variable| variable.home).collect();
        let mut globals = globals_of_users_modules(&modules(py)?);
        globals.retain(|global| global.home.is_none_or(|home| !known.contains(&home)));
        variables.extend(globals);
        Ok(Self { variables, spare_names: None, is_outermost_first: false })
    }
}

/// A returning function's variables cannot be read, but their values are still on the heap.
pub fn find_again<'py>(py: Python<'py>, roots: &[RootVariable]) -> PyResult<Bound<'py, PyDict>> {
    let names: FxHashMap<_, _> = roots.iter().map(|it| ((it.1, it.2), &it.0)).collect();
    let (_paused, found) = (CollectorPaused::new(py), PyDict::new(py));
    for object in py.import("gc")?.call_method0("get_objects")?.cast_into::<PyList>()? {
        if let Some(name) = names.get(&(address(&object), object.get_type_ptr() as usize)) {
            found.set_item(name, object)?;
        }
    }
    Ok(found)
}

fn modules(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    Ok(py.import("sys")?.getattr("modules")?.cast_into()?)
}

pub(super) fn walk<'py>(
    py: Python<'py>,
    start: Start<'py>,
    extent: Extent,
    target: Option<usize>,
) -> PyResult<Walk<'py>> {
    let modules = modules(py)?;
    let mut walk = Walk::new(&modules, target)?;
    let (modules_by_name, variables): (Vec<_>, Vec<_>) =
        start.variables.into_iter().partition(|it| it.object.is_instance_of::<PyModule>());
    let (mut users, libraries): (Vec<_>, _) = variables.into_iter().partition(|it| it.is_users);
    // Globals come last in the list, after each frame's variables from the innermost outwards.
    while let Some(code) = users.last().map(|it| it.code).filter(|_| start.is_outermost_first) {
        let first = users.iter().rposition(|it| it.code != code).map_or(0, |inner| inner + 1);
        add_variables(&mut walk, users.split_off(first));
    }
    add_variables(&mut walk, users);
    let mut spare = start.spare_names.map(|names| named(&names, true)).unwrap_or_default();
    spare.retain(|it| !it.object.is_instance_of::<PyModule>());
    add_variables(&mut walk, spare);
    if extent == Extent::Heap {
        add_variables(&mut walk, named(&modules, false));
        add_variables(&mut walk, modules_by_name);
    }
    add_variables(&mut walk, libraries);
    if extent == Extent::Heap {
        walk.follow_what_waits();
        add_rest_of_heap(&mut walk)?;
    }
    walk.follow_native_references();
    Ok(walk)
}

/// Makes each tensor that the walk has not reached a root. Those that can pin others go first.
pub(super) fn add_tensors<'py>(
    walk: &mut Walk<'py>,
    mut tensors: Vec<Bound<'py, PyAny>>,
    root: impl Fn(&Bound<'py, PyAny>) -> Option<Holder>,
) {
    tensors.sort_by_cached_key(|tensor| {
        let can_pin = host::facts(tensor)
            .is_some_and(|it| it.node().is_some() || it.grad.is_some() || it.base.is_some());
        Reverse((can_pin, BIRTHS.read(walk.py).get(address(tensor)).map(|it| it.serial)))
    });
    for tensor in tensors {
        if walk.add_root(&tensor, root(&tensor)) {
            walk.follow_native_references();
        }
    }
}

fn add_variables<'py>(walk: &mut Walk<'py>, variables: Vec<Variable<'py>>) {
    for Variable { object, name, code, is_users, .. } in variables {
        let holder = Holder { code, is_users, ..Holder::new(Root::Variable, name) };
        walk.add_root(&object, Some(holder));
    }
    walk.follow_python_references();
}

fn add_rest_of_heap(walk: &mut Walk<'_>) -> PyResult<()> {
    let py = walk.py;
    let mut heap: Vec<Bound<PyAny>> = py.import("gc")?.call_method0("get_objects")?.extract()?;
    for (part, object) in exit_callbacks(py, &heap)? {
        let callback = Holder::new(Root::ExitCallback, "atexit callback");
        walk.add_root(&object, Some(Holder { steps: attribute(part), ..callback }));
    }
    let target = walk.target.as_ref().map(|target| target.address);
    heap.retain(|object| !walk.has_seen(object) && Some(address(object)) != target);

    // A stack may have the address of an object that is gone, so only live objects are looked up.
    let mut on_stacks: FxHashMap<_, _> = stack_values(py)?.into_iter().collect();
    let (unreferenced, mut heap) = split_by_outside_references(heap);
    let mut copies = Vec::new();
    for object in unreferenced {
        let Some(copy) = copy_if_tuple(&object)? else {
            heap.push(object);
            continue;
        };
        match on_stacks.remove(&address(&object)) {
            Some(line) => add_in_use(walk, &copy, &line),
            None => copies.push(copy),
        }
    }
    for (object, line) in heap.iter().filter_map(|it| Some((it, on_stacks.get(&address(it))?))) {
        add_in_use(walk, object, line);
    }
    walk.follow_native_references();
    heap.retain(|object| !walk.has_seen(object));

    let (held_natively, garbage) = split_by_outside_references(heap);
    let is_tensor = |it: &Bound<PyAny>| is_a(it, &host(py).tensor);
    let (tensors, others): (Vec<_>, Vec<_>) = held_natively.into_iter().partition(is_tensor);
    for object in copies.into_iter().chain(others) {
        let name = format!("{} held by native code", type_name(&object));
        walk.add_root(&object, Some(Holder::new(Root::Unnamed, name)));
    }
    walk.follow_native_references();
    let is_open = autocast::is_open(py)?;
    let cache = || Holder::new(Root::AutocastCache, "autocast cache");
    add_tensors(walk, tensors, |tensor| (is_open && autocast::caches(tensor)).then(cache));

    // A cycle has no beginning, so its tensors are their own roots.
    let (tensors, others): (Vec<_>, Vec<_>) = garbage.into_iter().partition(is_tensor);
    for object in tensors.iter().chain(&others) {
        if !walk.has_seen(object) {
            walk.add_root(object, Some(Holder::new(Root::Garbage, "garbage cycle")));
        }
    }
    Ok(())
}

fn add_in_use<'py>(walk: &mut Walk<'py>, object: &Bound<'py, PyAny>, line: &Line) {
    let file = Path::new(&*line.file).file_name().unwrap_or_default().to_string_lossy();
    let name = format!("{} in use at {file}:{}", type_name(object), line.number);
    walk.add_root(object, Some(Holder::new(Root::Unnamed, name)));
}

/// A tuple that only native code holds may be half built, and its builder fails if it finds a
/// second reference to it. That thread can run whenever a tensor is freed, so the walk holds a
/// copy.
fn copy_if_tuple<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    if !object.is_exact_instance_of::<PyTuple>() {
        return Ok(None);
    }
    let mut items = Vec::new();
    each_referent(object, |item| items.push(item.clone()));
    Ok(Some(PyTuple::new(object.py(), items.into_iter().rev())?.into_any()))
}

/// First the objects that something else refers to than `objects` themselves, then the rest.
fn split_by_outside_references<'py>(
    objects: Vec<Bound<'py, PyAny>>,
) -> (Vec<Bound<'py, PyAny>>, Vec<Bound<'py, PyAny>>) {
    let mut counted: FxHashMap<_, usize> = objects.iter().map(|it| (address(it), 1)).collect();
    for object in &objects {
        each_referent(object, |it| _ = counted.entry(address(it)).and_modify(|count| *count += 1));
    }
    objects.into_iter().partition(|it| reference_count(it) > counted[&address(it)])
}
