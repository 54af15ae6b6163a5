//! Finds the user's `with` statement, behind `@contextmanager`, `ExitStack` or a subclass.

use pyo3::prelude::*;
use torcharena_core::leaks::Line;
use torcharena_core::thresholds::DEEPEST_WRAPPER;

use crate::arenas::Attachment;
use crate::cpython::{self, CallId, Code, Frame, Origin, Role, ThisThread, WithBlock, WithBlocks};
use crate::limits::covers::Generator;

/// Where a frame stood when the arena was entered.
#[derive(Clone, Copy)]
struct Mark {
    call: CallId,
    position: usize,
}

pub(super) struct Statement {
    pub(super) line: Line,
    pub(super) attachment: Attachment,
    /// The call that it is in, if that is a generator's and not a context manager's.
    pub(super) generator: Option<Generator>,
    /// A `@contextmanager` entered it, and may be resumed in another context to end it.
    pub(super) is_in_manager: bool,
    /// For a plain `with arena():`, the case to be quick about: the call, and the statement's
    /// index.
    direct: Option<(CallId, usize)>,
    wrapped: Vec<Mark>,
}

pub(super) struct Ending<'py> {
    pub(super) frame: Frame<'py>,
    pub(super) code: Code<'py>,
    pub(super) blocks: &'py WithBlocks,
    pub(super) block: &'py WithBlock,
}

impl Statement {
    pub(super) fn entering(py: Python<'_>) -> Self {
        let (mut wrapped, mut opener, mut direct) = (Vec::new(), None, None);
        let (mut callee, mut is_in_manager) = (None, false);
        for frame in ThisThread::attached(py).frames().take(DEEPEST_WRAPPER) {
            let Some(code) = frame.code(py) else { break };
            let mark = Mark { call: frame.call(), position: frame.position() };
            let entered = code.with_blocks().and_then(|blocks| blocks.entered_at(mark.position));
            let is_entering = entered.is_some();
            let is_driven = || {
                let caller = frame.caller().and_then(|caller| caller.code(py));
                caller.is_some_and(|caller| caller.role() == Role::Enter)
            };
            let is_wrapper = code.role() != Role::Other || (code.is_generator() && is_driven());
            is_in_manager |= is_wrapper && code.is_generator();
            let opens_it = is_entering || matches!(callee, None | Some(Role::EnterOnStack));
            if !is_wrapper && opens_it && opener.is_none() {
                // Any other frame may return and leave the arena open behind it.
                let attachment = match (is_entering, code.can_suspend()) {
                    (true, false) => Attachment::Running(mark.call),
                    (true, true) => Attachment::Resumable(mark.call),
                    (false, _) if code.is_generator() => Attachment::Resumable(mark.call),
                    (false, _) => Attachment::Floating,
                };
                if attachment != Attachment::Floating || callee.is_some() {
                    opener = Some((attachment, code, mark));
                }
            }
            if is_entering && !is_wrapper && callee.is_none() {
                direct = entered.map(|index| (mark.call, index));
                break;
            }
            wrapped.push(mark);
            if is_entering && !is_wrapper {
                break;
            }
            callee = Some(code.role());
        }
        let line = match opener {
            Some((_, code, mark)) if code.origin() != Origin::Internal => {
                code.line(mark.position).clone()
            }
            _ => cpython::user_line(py, None),
        };
        Self {
            line,
            attachment: opener.map_or(Attachment::Floating, |opener| opener.0),
            generator: opener.filter(|it| it.1.is_generator()).map(|(_, code, mark)| Generator {
                call: mark.call,
                is_async: code.is_async_generator(),
            }),
            is_in_manager,
            direct,
            wrapped,
        }
    }

    /// The `with` statements that opened the arena and are ending now: the user's, and a wrapper's.
    pub(super) fn endings<'py>(&self, py: Python<'py>) -> Vec<Ending<'py>> {
        let frames = ThisThread::attached(py).frames();
        match self.direct {
            Some((call, index)) => {
                let ending = |frame: Frame<'py>| {
                    let code = frame.code(py).filter(|_| frame.call() == call)?;
                    let blocks = code.with_blocks()?;
                    let block = blocks.get(index).filter(|it| !it.contains(frame.position()))?;
                    Some(Ending { frame, code, blocks, block })
                };
                frames.take(1).filter_map(ending).collect()
            }
            None => {
                frames.take(DEEPEST_WRAPPER).filter_map(|it| self.wrapped_ending(py, it)).collect()
            }
        }
    }

    fn wrapped_ending<'py>(&self, py: Python<'py>, frame: Frame<'py>) -> Option<Ending<'py>> {
        let mark = self.wrapped.iter().find(|mark| mark.call == frame.call())?;
        let (code, now) = (frame.code(py)?, frame.position());
        let blocks = code.with_blocks()?;
        // The call of `__exit__` is attributed to the line of the `with`.
        let is_exiting = |block: &&WithBlock| {
            !block.contains(now) && code.line(now) == code.line(block.entry.start)
        };
        let outermost = blocks.around(mark.position).filter(is_exiting).last()?;
        Some(Ending { frame, code, blocks, block: outermost })
    }
}
