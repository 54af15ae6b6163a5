"""`arena`, and the functions that go with it."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .._loader.extension import native
from .._report.report import Report
from . import cuda_graphs, devices
from .profile import report_on

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class ArenaStats(NamedTuple):
    """The counts are the arena's own. The bytes include its children's."""

    born: int
    released: int
    kept: int
    escaped: int
    live_bytes: int
    peak_bytes: int


class ProcessStats(NamedTuple):
    """Totals for what arenas made, kept tensors included."""

    live_tensors: int
    live_bytes: int
    peak_bytes: int
    reserved_bytes: int


class _Inert:
    """What Dynamo traces in place of an arena."""

    stats = ArenaStats(0, 0, 0, 0, 0, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, cls: object, error: object, traceback: object) -> None:
        return None

    def stats_on(self, device: devices.Device) -> ArenaStats:
        return self.stats

    def escape(self, obj: _T) -> _T:
        return obj

    adopt = __call__ = escape


class Block(native.Arena):
    """What `arena`, `unscoped` and `leak_check` share."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            return _Inert() if is_dynamo_compiling() else native.Arena.__new__(cls)

    @property
    def stats(self) -> ArenaStats:
        """The figures so far, with the CPU's bytes. They can still be read after the block."""
        return ArenaStats(**self._stats())

    def stats_on(self, device: devices.Device) -> ArenaStats:
        """As `stats`, with the bytes on `device`."""
        return ArenaStats(**self._stats(devices.resolve(device)))

    def __call__(self, function: _Function) -> _Function:
        """Gives each call a fresh arena, from which the return value escapes."""
        if isinstance(function, staticmethod | classmethod):
            return cast(_Function, type(function)(self(function.__func__)))
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        inner = inspect.unwrap(function)
        if any(map(_is_generator_function, (function, inner))):
            raise TypeError(
                "a generator function cannot be decorated with an arena, since its body runs "
                "after the call has returned. Put `with arena():` inside it."
            )
        code = getattr(inner, "__code__", None)

        def fresh() -> Block:
            block = native.Arena.__new__(type(self))
            block._copy_options(self, code)
            if hasattr(self, "__dict__"):
                block.__dict__ = copy.copy(self.__dict__)
            return block

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            block = fresh()
            with block:
                return block.escape(await function(*args, **kwargs))

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            block = fresh()
            with block:
                return block.escape(function(*args, **kwargs))

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(_Function, functools.wraps(function)(wrapper))


def _is_generator_function(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class arena(Block):
    """A scope for tensors: pooled memory, a budget, a leak watch, and release at the end.

    Use it as `with arena():`, entered once, or as the decorator `@arena()`.

    Args:
        name: Shown in errors and reports.
        limit: The most storage that it and its children may hold: bytes or text such as `"512MiB"`
            for the CPU, or a mapping such as `{"cpu": "4GiB", "cuda": "20GiB"}`. An allocation
            that would exceed it raises `torch.OutOfMemoryError`.
        spill: Makes the block fit its limit, by moving out tensors that only autograd holds until
            backward needs them: from a GPU to host memory, from the CPU to a file. A folder says
            where the file goes.
        release: `"locals"` releases what only the block's locals hold. `"all"` also releases
            what was stored elsewhere, apart from training state. `"none"` releases nothing.
        free_graphs: Also frees the autograd graph behind each tensor that escapes by itself.
        dry_run: Releases nothing, and warns where a real run would have raised.
        profile: Notes the line, module and role of all memory, for `report()`.
    """

    __slots__ = ()

    def report(self) -> Report:
        """What the peak was made of, during the block or after it. Needs `profile=True`."""
        return report_on(self)


native.construct_natively(arena)


class unscoped(Block):
    """A block whose tensors and handles belong to no arena."""

    __slots__ = ()

    def __init__(self) -> None:
        self._set_purpose(native.Purpose.UNSCOPED, False)


def keep(obj: _T) -> _T:
    """Takes the tensors and handles in `obj` out of every arena. Returns `obj`."""
    if not is_dynamo_compiling():
        native.keep(obj)
    return obj


def release(obj: object) -> None:
    """Releases the tensors and closes the handles in `obj` now, whoever refers to them."""
    if not is_dynamo_compiling():
        native.release(obj)


def is_released(obj: object) -> bool:
    """Whether a tensor has been released, or a handle closed or transferred."""
    return native.is_released(obj)


def stats(device: devices.Device = "cpu") -> ProcessStats:
    """The process's totals for what arenas made, with the bytes on `device`."""
    device = devices.resolve(device)
    figures = native.stats(device)
    figures["reserved_bytes"] += devices.cached_by_torch(device)
    return ProcessStats(**figures)


def trim() -> None:
    """Gives idle memory back to the operating system now, and torch's idle CUDA cache too."""
    native.trim()
    cuda_graphs.empty_cache()
