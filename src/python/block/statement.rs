//! Finds the user's `with` statement, behind `@contextmanager`, `ExitStack` or a subclass.

use pyo3::prelude::*;

use crate::leaks::Line;
use crate::python::cpython::{self, Block, Call, Code, Frame, Origin, Role, Thread};
use crate::python::tracking::arena::Anchor;

/// How many frames a wrapper may put between the statement and the arena.
const DEEPEST_WRAPPER: usize = 12;

/// Where a frame stood when the arena was entered.
#[derive(Clone, Copy)]
struct Mark {
    call: Call,
    position: usize,
}

pub(crate) struct Statement {
    pub(crate) line: &'static Line,
    pub(crate) anchor: Anchor,
    /// Set for a plain `with arena():`, which is the case to be quick about.
    direct: Option<Mark>,
    wrapped: Vec<Mark>,
}

pub(crate) struct Ending<'py> {
    pub(crate) frame: Frame,
    pub(crate) code: Code<'py>,
    pub(crate) block: &'py Block,
}

impl Statement {
    pub(crate) fn entering(py: Python<'_>) -> Self {
        let (mut wrapped, mut home, mut direct) = (Vec::new(), None, None);
        let mut callee = None;
        for frame in Thread::attached(py).frames().take(DEEPEST_WRAPPER) {
            let Some(code) = frame.code(py) else { break };
            let mark = Mark { call: frame.call(), position: frame.position() };
            let is_entering =
                code.blocks().iter().any(|block| block.entry.contains(&mark.position));
            let is_driven = || {
                let caller = frame.caller().and_then(|caller| caller.code(py));
                caller.is_some_and(|caller| caller.role() == Role::Enter)
            };
            let is_wrapper = code.role() != Role::Other || (code.is_generator() && is_driven());
            let opens_it = is_entering || matches!(callee, None | Some(Role::EnterOnStack));
            if !is_wrapper && opens_it && home.is_none() {
                // Any other frame may return and leave the arena open behind it.
                let anchor = match (is_entering, code.can_suspend()) {
                    (true, false) => Anchor::Running(mark.call),
                    (true, true) => Anchor::Resumable(mark.call),
                    (false, _) if code.is_generator() => Anchor::Resumable(mark.call),
                    (false, _) => Anchor::Floating,
                };
                if anchor != Anchor::Floating || callee.is_some() {
                    home = Some((anchor, code, mark));
                }
            }
            if is_entering && !is_wrapper && callee.is_none() {
                direct = Some(mark);
                break;
            }
            wrapped.push(mark);
            if is_entering && !is_wrapper {
                break;
            }
            callee = Some(code.role());
        }
        let line = match home {
            Some((_, code, mark)) if code.origin() != Origin::Internal => code.line(mark.position),
            _ => cpython::user_line(py, None),
        };
        Self { line, anchor: home.map_or(Anchor::Floating, |home| home.0), direct, wrapped }
    }

    /// The `with` statements that opened the arena and are ending now: the user's, and a wrapper's.
    pub(crate) fn endings<'py>(&self, py: Python<'py>) -> Vec<Ending<'py>> {
        let ending = |frame: Frame| {
            let code = frame.code(py)?;
            let mut marks = self.direct.iter().chain(&self.wrapped);
            let mark = marks.find(|mark| mark.call == frame.call())?;
            let now = frame.position();
            // Blocks are listed in the order they open, so this finds the outermost.
            let block = code.blocks().iter().find(|block| {
                let entered_here = block.entry.contains(&mark.position);
                let has_left =
                    (entered_here || block.contains(mark.position)) && !block.contains(now);
                // The call of `__exit__` is attributed to the line of the `with`.
                let is_exiting = || std::ptr::eq(code.line(now), code.line(block.entry.start));
                has_left && (entered_here && self.direct.is_some() || is_exiting())
            })?;
            Some(Ending { frame, code, block })
        };
        let depth = if self.direct.is_some() { 1 } else { DEEPEST_WRAPPER };
        Thread::attached(py).frames().take(depth).filter_map(ending).collect()
    }
}
