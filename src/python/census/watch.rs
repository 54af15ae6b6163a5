//! Leak watch: looks closer when what a line's passes leave behind keeps growing.

use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::survey::{self, Subject};
use crate::leaks::{LEAK_BYTES, LEAK_PASSES};
use crate::python::cpython::collector_is_enabled;
use crate::python::host::{Finding, callbacks};
use crate::python::tracking::{Arena, Site};

/// Call it once the arena has closed.
#[inline]
pub(crate) fn after_pass(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let is_due = arena.site.growth.borrow_mut().observe(arena.site.level());
    if is_due { look(py, arena) } else { Ok(()) }
}

#[cold]
fn look(py: Python<'_>, arena: &Arena) -> PyResult<()> {
    let site = &*arena.site;
    if collector_is_enabled(py) {
        py.import("gc")?.call_method0("collect")?;
    }
    let persists = site.growth.borrow_mut().persists(site.level());
    if !persists || site.has_warned.get() {
        return Ok(());
    }
    let leaks = growing(site, survey::take(py, &Subject::Site(site))?);
    let bytes: usize = leaks.iter().map(|it| it.direct_bytes + it.pinned_bytes).sum();
    // The census cannot see all that the pool counted, such as a kernel's caches.
    if bytes >= LEAK_BYTES / 4 * 3 && !site.has_warned.replace(true) {
        callbacks(py).warn_leak(py, leaks, (&site.line).into(), arena.options.name.as_deref())?;
    }
    Ok(())
}

/// A group grows if it dates from many passes. One that each pass replaces, as a KV cache is,
/// grows only if it has more members than at the last census.
fn growing(site: &Site, mut findings: Vec<Finding>) -> Vec<Finding> {
    let (pass, mut counts) = (site.passes.get(), FxHashMap::default());
    findings.iter().for_each(|it| *counts.entry(it.born.clone()).or_insert(0) += it.count);
    let last = site.last_census.take();
    if last.is_none() {
        site.growth.borrow_mut().look_again_soon();
    }
    for finding in findings.iter_mut().filter(|finding| !finding.is_bounded) {
        let bytes = finding.direct_bytes + finding.pinned_bytes;
        finding.bytes_per_pass = match &last {
            _ if finding.birth_times >= LEAK_PASSES => Some(bytes / (finding.span as usize + 1)),
            Some((then, before)) => {
                let before = before.get(&finding.born);
                let gained =
                    before.map_or(0, |before| counts[&finding.born].saturating_sub(*before));
                (gained >= LEAK_PASSES)
                    .then(|| bytes / finding.count * gained / (pass - then).max(1) as usize)
            }
            None => None,
        };
    }
    site.last_census.set(Some((pass, counts)));
    findings.retain(|finding| finding.bytes_per_pass.is_some());
    findings
}
