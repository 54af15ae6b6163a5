//! What an arena is asked to do.

#![expect(clippy::disallowed_types, reason = "PyO3 makes an enum's members at import")]

use std::rc::Rc;

use pyo3::prelude::*;
use torcharena_core::budget::Limits;
use torcharena_core::leaks::Line;

use super::spill::Spill;
use crate::profile::Coverage;

/// The `release=` argument.
#[derive(Clone, Copy, PartialEq, Default)]
pub enum Policy {
    #[default]
    Locals,
    All,
    None,
}

#[pyclass(frozen, eq, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[pyo3(module = "torcharena._native")]
#[derive(Clone, Copy, PartialEq, Default)]
pub enum Purpose {
    #[default]
    Ordinary,
    /// `unscoped()`: hides the arenas around it.
    Unscoped,
    /// `leak_check()`.
    LeakCheck,
    /// `torcharena run`: current on every thread that has no other.
    WholeProgram,
}

#[derive(Clone, Default)]
pub struct Options {
    pub name: Option<Rc<str>>,
    pub limit: Limits,
    pub spill: Option<Spill>,
    pub policy: Policy,
    pub free_graphs: bool,
    pub dry_run: bool,
    pub profile: bool,
    pub purpose: Purpose,
    /// Record the whole call stack of each birth.
    pub stacks: bool,
    /// A decorated function's line, which stands in for that of a `with`.
    pub line: Option<Line>,
}

impl Options {
    #[inline]
    pub fn has_profile(&self) -> bool {
        self.profile || self.purpose == Purpose::WholeProgram
    }

    pub fn coverage(&self) -> Coverage {
        match self.purpose {
            Purpose::WholeProgram => Coverage::WholeProgram,
            _ if self.profile => Coverage::Profile,
            _ => Coverage::Limit,
        }
    }

    /// Whether its limit goes with the work that its block starts. That of `run` covers all
    /// already.
    #[inline]
    pub fn covers_other_work(&self) -> bool {
        !self.limit.is_empty() && !self.dry_run && self.purpose != Purpose::WholeProgram
    }

    /// Whether it hears of each allocation or birth inside it, at any depth.
    #[inline]
    pub fn watches(&self) -> bool {
        self.has_profile() || self.spill.is_some() || self.purpose == Purpose::LeakCheck
    }

    /// As a message starts.
    pub fn describe(&self, line: &Line) -> String {
        match &self.name {
            Some(name) => format!("The arena {name:?} at {line}"),
            None => format!("The arena at {line}"),
        }
    }

    /// Whether blocks must know their lines, for a profile or for a refusal's message.
    #[inline]
    pub fn needs_attribution(&self) -> bool {
        self.has_profile() || !self.limit.is_empty()
    }

    /// Whether the end of the block must know what `keep` and `escape` took out of it.
    pub fn needs_handed_on(&self) -> bool {
        self.policy == Policy::All || self.purpose == Purpose::LeakCheck
    }
}
