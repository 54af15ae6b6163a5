"""Tells one call of a function from the next, and hears when a call returns.

A frame's address is soon reused, and holding the frame would keep its variables alive. So a mark is
put in its `f_trace`. Python drops that as the call returns, just before it drops the variables.
"""

import itertools
import sys
from types import FrameType

import torch

from .._loader.extension import native

# As in `profile/wrappers.rs`.
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_numbers = itertools.count(1)


class Mark:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.on_return = native.Farewell()

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        """A tracer that starts during the call takes the mark for the frame's trace function."""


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
    return frame.f_code is _MODULE_CALL


def module_call() -> int | None:
    frame = next(filter(is_module_call, outermost_first(sys._getframe(1))), None)
    found = mark(frame) if frame else None
    return found.number if found else None


def return_early() -> None:
    """For `sys.exit`. A frame that an exception has ended drops its variables before its mark."""
    for frame in reversed(outermost_first(sys._getframe().f_back)):
        if isinstance(frame.f_trace, Mark) and frame.f_trace.on_return.function:
            frame.f_trace.on_return.function()
