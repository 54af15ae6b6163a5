"""Follows CUDA graphs from their capture to their end, so that nothing frees what they use."""

import gc
import threading
import weakref
from typing import Any

import torch

from .._loader.extension import native
from .wrapping import Function, wrap

_captures: weakref.WeakKeyDictionary[object, native.Capture] = weakref.WeakKeyDictionary()
# Emptying the cache would spoil a capture that another thread began meanwhile.
_starting = threading.RLock()


def follow_cuda_graphs() -> None:
    """Wraps the native classes, which torch's public ones call. A CPU-only torch has neither."""
    hooks = {"capture_begin": _begin, "capture_end": _end, "capture_end_pre": _end, "reset": _reset}
    found = (getattr(torch._C, name, None) for name in ("_CUDAGraph", "_acceleratorGraph"))
    classes = tuple(filter(None, found))
    for cls in classes:
        for method in hooks.keys() & vars(cls).keys():
            wrap(cls, method, hooks[method])
    if torch.cuda.is_initialized():
        for graph in [it for it in gc.get_objects() if issubclass(type(it), classes)]:
            _follow_early(graph)


def empty_cache() -> None:
    """Gives torch's idle CUDA and pinned memory back, unless a capture is open. Starts nothing."""
    if not torch.cuda.is_initialized():
        return
    # Torch makes a context on the current GPU for this, and a new thread's is the first.
    gpus = torch.cuda.current_device(), *range(torch.cuda.device_count())
    used = next(filter(torch._C._cuda_hasPrimaryContext, gpus), None)
    with _starting:
        if used is not None and not native.Capture.any_is_open() and not _is_capturing():
            with torch.cuda.device(used):
                torch.cuda.empty_cache()
                torch._C._host_emptyCache()


def _is_capturing() -> bool:
    is_used = torch._C._cuda_hasPrimaryContext(torch.cuda.current_device())
    return is_used and torch.cuda.is_current_stream_capturing()


def _follow_early(graph: Any) -> None:
    try:
        graph.pool()
        is_open = False
    except RuntimeError:  # no capture has ended, and only the thread that is in one can tell
        is_open = _is_capturing() or threading.active_count() > 1
        if not is_open:
            return
    capture = _captures.setdefault(graph, native.Capture(is_early=True))
    if not is_open:
        capture.end()


def _begin(begin: Function, graph: object, /, *args: Any, **kwargs: Any) -> None:
    with _starting:
        begin(graph, *args, **kwargs)
        _captures[graph] = native.Capture(is_early=False)


def _end(end: Function, graph: object) -> None:
    try:
        end(graph)
    finally:
        if capture := _captures.get(graph):
            capture.end()


def _reset(reset: Function, graph: object) -> None:
    reset(graph)
    _captures.pop(graph, None)
