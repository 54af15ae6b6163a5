"""Tells one call of a function from the next, and hears when a call returns.

A frame's address is soon reused, and holding the frame would keep its variables alive. So a mark is
put in its `f_trace`. Python drops that as the call returns, just before it drops the variables.
"""

import itertools
import sys
from collections.abc import Callable
from types import FrameType

# As in `tracking/looks.rs`.
_MODULE_CALLS = ("_call_impl", "forward")
_numbers = itertools.count(1)


class Mark:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.on_return: Callable[[], None] | None = None

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        """A tracer that starts during the call takes the mark for the frame's trace function."""

    def __del__(self) -> None:
        if self.on_return:
            self.on_return()


def mark(frame: FrameType) -> Mark | None:
    """`None` if a debugger or a coverage tool is tracing the frame."""
    if frame.f_trace is None:
        frame.f_trace = Mark()
    return frame.f_trace if isinstance(frame.f_trace, Mark) else None


def outermost_first(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def is_module_call(frame: FrameType) -> bool:
    return frame.f_code.co_name in _MODULE_CALLS


def module_call() -> int | None:
    frame = next(filter(is_module_call, outermost_first(sys._getframe(1))), None)
    found = mark(frame) if frame else None
    return found.number if found else None
