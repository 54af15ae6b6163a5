//! `why_alive`: every path that leads to one object.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use rustc_hash::{FxHashMap, FxHashSet};

use super::paths::path;
use super::roots::{self, Extent, Start};
use super::walk::{Node, Walk, wait_for_other_walks};
use crate::blocks::Unscoped;
use crate::cpython::{CollectorPaused, address, each_referent};
use crate::host::{self, Holder};
use crate::reach::Variable;

const NATIVE_CODE: &str = "<native code>";

/// Shortest first, with repeats: a name comes once for each function that has it.
/// `is_own_name` picks the variables that do not count if they name the object.
pub fn paths_to<'py>(
    object: &Bound<'py, PyAny>,
    is_own_name: impl Fn(&Variable<'py>) -> bool,
) -> PyResult<Vec<String>> {
    let py = object.py();
    wait_for_other_walks(py);
    let (_paused, _unscoped) = (CollectorPaused::new(py), Unscoped::enter(py)?);
    let mut start = Start::here(py)?;
    let variables = &mut start.variables;
    let opened: FxHashSet<_> = variables.iter().filter_map(|it| it.home).collect();
    // pytest keeps the parts of an assertion in variables whose names start with `@`.
    variables.retain(|it| !(it.object.is(object) && is_own_name(it) || it.name.starts_with('@')));
    let mut walk = roots::walk(py, start, Extent::Heap, Some(address(object)))?;
    let Some(target) = walk.target.take() else { return Ok(Vec::new()) };

    let is_linked = target.arrivals.iter().any(|it| it.link.is_some());
    let first = walk.nodes.len();
    // What a namespace or a cell holds has been found already, under its variable's name.
    let mut arrivals = target.arrivals;
    arrivals.retain(|it| !opened.contains(&address(&walk.nodes[it.parent].object)));
    walk.nodes.extend(arrivals);
    let mut ends: Vec<_> = (first..walk.nodes.len()).collect();
    ends.extend(detours(&mut walk, &ends, &target.names, &opened));

    let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
    for (address, root) in target.names {
        if address == target.address && seen.insert((root.to_string(), root.code)) {
            found.push(root.to_string());
        }
    }
    for end in ends {
        found.push(path(&walk, end).map_or(NATIVE_CODE.into(), |holder| holder.to_string()));
    }
    found.sort_by_key(|path| (path.matches(['.', '[']).count(), path.len()));
    if !is_linked && host::facts(object).is_some_and(|it| it.other_users() > 0) {
        found.push(NATIVE_CODE.into());
    }
    Ok(found)
}

/// The walk knows one path to each container on the way. This adds nodes for its other holders,
/// and returns the ends of the new paths.
fn detours(
    walk: &mut Walk,
    ends: &[usize],
    names: &[(usize, Holder)],
    opened: &FxHashSet<usize>,
) -> Vec<usize> {
    // By address: a node on a path, and the end of that path.
    let mut on_paths = FxHashMap::<_, Vec<_>>::default();
    for &end in ends {
        let is_plain = |&node: &usize| !leads_everywhere(&walk.nodes[node].object);
        for node in walk.ancestry(end).skip(1).take_while(is_plain) {
            on_paths.entry(address(&walk.nodes[node].object)).or_default().push((node, end));
        }
    }
    let joined_at = |address| on_paths.get(&address).into_iter().flatten().copied();

    let mut joins = Vec::new();
    for (address, root) in names {
        joins.extend(joined_at(*address).map(|(node, end)| (Err(root.clone()), node, end)));
    }
    let is_opened = |&node: &usize| opened.contains(&address(&walk.nodes[node].object));
    for holder in (0..ends.first().copied().unwrap_or(0)).filter(|it| !is_opened(it)) {
        each_referent(&walk.nodes[holder].object, |referent| {
            for (node, end) in joined_at(address(referent)) {
                let is_new = walk.nodes[node].parent != holder;
                let below = || walk.ancestry(end).take_while(|&it| it != node).chain([node]);
                let is_a_loop = || walk.ancestry(holder).any(|it| below().any(|own| own == it));
                if is_new && !is_a_loop() {
                    joins.push((Ok(holder), node, end));
                }
            }
        });
    }

    let copy_path = |(holder, node, end): (Result<usize, Holder>, usize, usize)| {
        let mut rest: Vec<_> = walk.ancestry(end).take_while(|&it| it != node).collect();
        let start = walk.nodes.len();
        let parent = *holder.as_ref().unwrap_or(&start);
        walk.roots.extend(holder.err().map(|root| (start, root)));
        walk.nodes.push(Node { parent, link: None, ..walk.nodes[node].clone() });
        while let Some(next) = rest.pop() {
            walk.nodes.push(Node { parent: walk.nodes.len() - 1, ..walk.nodes[next].clone() });
        }
        walk.nodes.len() - 1
    };
    joins.into_iter().map(copy_path).collect()
}

fn leads_everywhere(object: &Bound<'_, PyAny>) -> bool {
    let is_globals = |names: &Bound<PyDict>| names.contains("__builtins__").unwrap_or(false);
    object.is_instance_of::<PyModule>()
        || object.is_instance_of::<PyType>()
        || object.cast_exact::<PyDict>().is_ok_and(is_globals)
}
