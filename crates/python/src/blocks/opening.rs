//! Opens an arena inside whatever pays for the running code.

use std::rc::Rc;
use std::sync::Arc;

use pyo3::prelude::*;
use torcharena_core::budget::{Budget, Limits, Pass};
use torcharena_core::leaks::Line;
use torcharena_core::thresholds::DEEPEST_WATCHING;

use crate::arenas::{Arena, Attachment, Options, current};
use crate::host::ArenaError;
use crate::limits::payer;

/// Makes the new arena current.
#[inline]
pub fn open(
    py: Python<'_>,
    options: Options,
    line: &Line,
    attachment: Attachment,
) -> PyResult<Rc<Arena>> {
    let parent = current::arena(py);
    if options.watches() && parent.as_ref().is_some_and(is_as_deep_as_can_be) {
        return Err(ArenaError::new_err(format!(
            "the arena at {line} is inside {DEEPEST_WATCHING} others that profile, spill or check \
             for leaks, and that is as deep as those can nest. An outer one covers all inside it, \
             so use a plain arena here."
        )));
    }
    let open_account = |limits: &Limits, pass: Pass| {
        payer::with_enclosing(|account, limited| {
            (Budget::with_limits(account, limits, Some(pass)), limited.map(Arc::clone))
        })
    };
    let arena = Rc::new(Arena::new(py, options, parent, line, attachment, open_account));
    current::make_current(py, &arena);
    Ok(arena)
}

/// The stored count includes arenas that have closed since, as overlapping ones do.
fn is_as_deep_as_can_be(arena: &Rc<Arena>) -> bool {
    let watching = arena.lineage().filter(|it| it.is_open() && it.options.watches());
    arena.watching >= DEEPEST_WATCHING && watching.count() >= DEEPEST_WATCHING
}
