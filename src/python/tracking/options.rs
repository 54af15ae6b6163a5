//! What an arena is asked to do.

use std::rc::Rc;

use pyo3::prelude::*;

use super::spill::Spill;
use crate::budget::Limits;
use crate::leaks::Line;

/// The `release=` argument.
#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) enum Policy {
    #[default]
    Locals,
    All,
    None,
}

#[pyclass(
    frozen,
    eq,
    from_py_object,
    rename_all = "SCREAMING_SNAKE_CASE",
    module = "torcharena._native"
)]
#[derive(Clone, Copy, PartialEq, Default)]
pub(crate) enum Purpose {
    #[default]
    Ordinary,
    /// `unscoped()`: hides the arenas around it.
    Unscoped,
    /// `leak_check()`.
    LeakCheck,
    /// `torcharena run`: current on every thread that has no other.
    WholeProgram,
}

/// The `limit=` argument.
#[derive(Clone, Default)]
pub(crate) struct Limit {
    pub(crate) by_device: Limits,
    /// It was one size, which limits the CPU alone but may have been meant for a GPU.
    pub(crate) names_no_device: bool,
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) name: Option<Rc<str>>,
    pub(crate) limit: Limit,
    pub(crate) spill: Option<Spill>,
    pub(crate) policy: Policy,
    pub(crate) free_graphs: bool,
    pub(crate) dry_run: bool,
    pub(crate) profile: bool,
    pub(crate) purpose: Purpose,
    /// Record the whole call stack of each birth.
    pub(crate) stacks: bool,
    /// A decorated function's line, which stands in for that of a `with`.
    pub(crate) line: Option<Line>,
}

impl Options {
    #[inline]
    pub(crate) fn has_profile(&self) -> bool {
        self.profile || self.purpose == Purpose::WholeProgram
    }

    /// Whether blocks must know their lines, for a profile or for a refusal's message.
    #[inline]
    pub(crate) fn needs_attribution(&self) -> bool {
        self.has_profile() || !self.limit.by_device.is_empty()
    }

    /// Whether the end of the block must know what `keep` and `escape` took out of it.
    pub(super) fn needs_handed_on(&self) -> bool {
        self.policy == Policy::All || self.purpose == Purpose::LeakCheck
    }
}
