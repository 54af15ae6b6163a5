"""Follows CUDA graphs from their capture to their end, so that nothing frees what they use."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._loader.extension import native

_captures: weakref.WeakKeyDictionary[object, native.Capture] = weakref.WeakKeyDictionary()
# Emptying the cache would spoil a capture that another thread began meanwhile.
_starting = threading.RLock()


def follow() -> None:
    """Wraps the native classes, which torch's public ones call. A CPU-only torch has neither."""
    hooks = {"capture_begin": _begin, "capture_end": _end, "capture_end_pre": _end, "reset": _reset}
    for name in "_CUDAGraph", "_acceleratorGraph":
        cls = getattr(torch._C, name, object)
        for method in hooks.keys() & vars(cls).keys():
            setattr(cls, method, _wrap(getattr(cls, method), hooks[method]))


def empty_cache() -> None:
    """Gives torch's idle CUDA memory back, if CUDA has started and no capture is open."""
    if torch.cuda.is_initialized():
        with _starting:
            if not native.Capture.any_is_open() and not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()


def _wrap(method: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(graph: object, *args: Any, **kwargs: Any) -> Any:
        return hook(graph, lambda: method(graph, *args, **kwargs))

    return call


def _begin(graph: object, begin: Callable[[], None]) -> None:
    with _starting:
        begin()
        _captures[graph] = native.Capture()


def _end(graph: object, end: Callable[[], None]) -> None:
    try:
        end()
    finally:
        if capture := _captures.get(graph):
            capture.end()


def _reset(graph: object, reset: Callable[[], None]) -> None:
    reset()
    _captures.pop(graph, None)
