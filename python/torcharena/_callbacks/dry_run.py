"""Marks what a real run would have released, so that using it warns and then works."""

import contextlib
import functools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._lines import Line, line_table
from .._loader.extension import native
from .released import explain
from .warn import warn_once

_marks = WeakIdKeyDictionary()


def _warn_and_call(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    tensors = native.tensors_in((args, kwargs))
    marked = [(tensor, type(tensor)) for tensor in tensors if _is_marked(tensor)]
    if not marked:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
    if func is not torch.Tensor.__repr__:
        text = explain(_marks[marked[0][0]], "would have been released")
        warn_once(f"dry run: {text}", native.user_line())
    # With their own classes back, the tensors give exactly the results that they would have.
    try:
        for tensor, marking in marked:
            tensor.__class__ = marking.__mro__[1]
        return func(*args, **(kwargs or {}))
    finally:
        for tensor, marking in marked:
            if not native.is_released(tensor):
                tensor.__class__ = marking


def _is_marked(tensor: torch.Tensor) -> bool:
    return "_torcharena_dry_run" in vars(type(tensor)) and tensor in _marks


@functools.cache
def _marking_class(original: type) -> type:
    namespace = {
        "__slots__": (),
        "__module__": original.__module__,
        "__torch_function__": classmethod(_warn_and_call),
        "_torcharena_dry_run": True,
    }
    return type(original)(original.__name__, (original,), namespace)


def mark_dry_run(tensor: torch.Tensor, record: native.ReleaseRecord) -> None:
    if not _is_marked(tensor):
        _marks[tensor] = record
        with contextlib.suppress(TypeError):  # the class may refuse to be subclassed
            tensor.__class__ = _marking_class(type(tensor))


def warn_dry_run_close(label: str, arena_line: Line) -> None:
    lines = [f"dry run: this {label} would have been closed.", *line_table(("closed", arena_line))]
    warn_once("\n".join(lines), native.user_line())
