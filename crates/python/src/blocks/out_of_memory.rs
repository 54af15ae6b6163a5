//! Makes room for a retry after a block has run out of memory.

use std::iter;

use pyo3::exceptions::{PyBaseExceptionGroup, PyMemoryError};
use pyo3::prelude::*;
use pyo3::types::{PyFrame, PyTraceback, PyTuple};
use rustc_hash::FxHashSet;
use torcharena_torch::allocator::quotes_failed_allocation;

use crate::cpython::{address, clear_finished_frame};
use crate::host::OutOfMemoryError;

type Error<'py> = Bound<'py, PyAny>;

/// Whether it is a failed allocation's own error. Only the failure's very message counts as its
/// text.
pub fn is_out_of_memory(error: &Error<'_>) -> bool {
    let first_argument = || error.getattr("args").ok()?.get_item(0).ok()?.extract::<String>().ok();
    error.is_instance_of::<OutOfMemoryError>()
        || error.is_instance_of::<PyMemoryError>()
        || first_argument().is_some_and(|text| quotes_failed_allocation(&text))
}

/// The errors that are out-of-memory errors or stand for one, among `error` and those that it
/// wraps.
pub(super) fn failures<'py>(error: &Error<'py>) -> Vec<Error<'py>> {
    // Each error, with the index of the one that wraps it.
    let (mut all, mut seen) = (vec![(error.clone(), None)], FxHashSet::from_iter([address(error)]));
    let (mut next, mut failed) = (0, FxHashSet::default());
    while let Some((error, _)) = all.get(next).cloned() {
        if is_out_of_memory(&error) {
            let outwards = iter::successors(Some(next), |&index| all[index].1);
            outwards.take_while(|&index| failed.insert(index)).for_each(drop);
        }
        let inner = wrapped_by(&error).into_iter().filter(|inner| seen.insert(address(inner)));
        all.extend(inner.map(|inner| (inner, Some(next))));
        next += 1;
    }
    all.into_iter().enumerate().filter(|it| failed.contains(&it.0)).map(|it| it.1.0).collect()
}

/// Their tracebacks would otherwise hold every activation through a retry inside `except`.
pub(super) fn clear_failed_calls(error: &Error<'_>) {
    failures(error).iter().flat_map(frames).for_each(|frame| clear_finished_frame(&frame));
    // An error from further down in a handler keeps its own calls, but not those that had failed.
    let (mut later, mut in_use) = (error.clone(), FxHashSet::default());
    while let Some(earlier) = later.getattr("__context__").ok().filter(|it| !it.is_none()) {
        if !in_use.insert(address(&earlier)) {
            break;
        }
        in_use.extend(frames(&later).map(|frame| address(&frame)));
        let failed = is_out_of_memory(&earlier).then(|| frames(&earlier)).into_iter().flatten();
        failed.filter(|it| !in_use.contains(&address(it))).for_each(|it| clear_finished_frame(&it));
        later = earlier;
    }
}

fn wrapped_by<'py>(error: &Error<'py>) -> Vec<Error<'py>> {
    let field = |name| error.getattr(name).ok().filter(|value| !value.is_none());
    // An error that a handler raises itself takes the place of the one that it caught. One from
    // further down, as in a retry, merely happened meanwhile.
    let is_replaced = |caught: &Error<'py>| {
        frames(caught)
            .next()
            .zip(frames(error).last())
            .is_some_and(|(caught, raised)| caught.is(&raised))
    };
    let members = error.is_instance_of::<PyBaseExceptionGroup>().then(|| field("exceptions"));
    let members = members.flatten().and_then(|members| members.cast_into::<PyTuple>().ok());
    let others = [field("__cause__"), field("__context__").filter(is_replaced)];
    members.into_iter().flatten().chain(others.into_iter().flatten()).collect()
}

/// Outermost first.
fn frames<'py>(error: &Error<'py>) -> impl Iterator<Item = Bound<'py, PyFrame>> + use<'py> {
    let as_traceback = |object: PyResult<Error<'py>>| object.ok()?.cast_into::<PyTraceback>().ok();
    let first = as_traceback(error.getattr("__traceback__"));
    iter::successors(first, move |entry| as_traceback(entry.getattr("tb_next")))
        .filter_map(|entry| entry.getattr("tb_frame").ok()?.cast_into().ok())
}
