"""`arena`, and the functions that go with it."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from .._hooks import cuda_graphs
from .._loader.extension import native
from .._report.report import Report
from . import devices
from .profile import report_on

_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


class ArenaStats(NamedTuple):
    """An arena's counts of its own tensors and handles, and its bytes on one device.

    Attributes:
        born: How many were created in it.
        released: How many it released.
        kept: How many were passed to `keep()`.
        escaped: How many left it and stayed usable.
        live_bytes: The storage in use now, nested arenas included.
        peak_bytes: The highest that `live_bytes` has been.
    """

    born: int
    released: int
    kept: int
    escaped: int
    live_bytes: int
    peak_bytes: int


class ProcessStats(NamedTuple):
    """Totals for everything that arenas created, including tensors passed to `keep()`.

    Attributes:
        live_tensors: How many tensors are alive.
        live_bytes: The storage in use now.
        peak_bytes: The highest that `live_bytes` has been.
        reserved_bytes: What the CPU pool, or torch's cache on a GPU, holds in use or idle.
    """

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


def _leave_the_graph() -> None:
    """Has Dynamo run the block eagerly. With `fullgraph=True` it raises instead, with this text."""
    torch._dynamo.graph_break(
        msg="an arena's limit cannot be compiled. Put it around the call of the compiled function."
    )


class Block(native.Arena):
    """What `arena`, `unscoped` and `leak_check` share."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __new__(cls, *args, **kwargs):
            if is_dynamo_compiling():
                may_add_limit = issubclass(cls, arena) and cls.__init__ is not arena.__init__
                has_limit = kwargs.get("limit") is not None or kwargs.get("spill")
                if not has_limit and not may_add_limit:
                    return _Inert()
                _leave_the_graph()
            return native.Arena.__new__(cls)

    @property
    def stats(self) -> ArenaStats:
        """The `ArenaStats` so far, with the CPU's bytes. It can be read after the block too."""
        return ArenaStats(*self._stats("cpu"))

    def stats_on(self, device: devices.Device) -> ArenaStats:
        """The same as `stats`, with the bytes on `device`, such as `"cuda:0"`."""
        return ArenaStats(*self._stats(devices.resolve(device)))

    def __call__(self, function: _Function) -> _Function:
        """Gives each call a fresh arena, from which the return value escapes.

        With `profile=True`, the result has a `report()`, which is that of its latest call.
        """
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

        has_limit, has_profile = self._has_limit_and_profile()
        latest: list[native.Arena] = [self]

        def fresh() -> Block:
            block = native.Arena.__new__(type(self))
            if has_profile:
                latest[0] = block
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
                if not has_limit:
                    return function(*args, **kwargs)
                _leave_the_graph()
            block = fresh()
            with block:
                return block.escape(function(*args, **kwargs))

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        functools.update_wrapper(wrapper, function)
        if has_profile:
            vars(wrapper)["report"] = lambda: report_on(latest[0])
        return cast(_Function, wrapper)


def _is_generator_function(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class arena(Block):
    """Tracks the tensors that a block creates, and releases those in its variables at the end.

    Write `with arena():`, or decorate a plain or `async` function with `@arena()`. Each call then
    gets a new arena, and its return value stays usable. Arenas nest, and each is entered only once.
    An arena also pools CPU memory, and warns if a loop around it leaks.

    Args:
        name: Shown in errors and reports. One that looks like a size is a `ValueError`.
        limit (int | str | Mapping | None): The most tensor storage that the block may hold,
            counting nested arenas and the tasks, threads and executor jobs that it starts. A size
            such as `"512MiB"` applies to each device, and `{"cpu": "4GiB", "cuda": "20GiB"}` names
            them. An allocation that would exceed it raises `torch.OutOfMemoryError`.
        spill: Move tensors out until they are needed, rather than pass `limit`, fill a GPU, or take
            the process past nine tenths of the memory. Any of the CPU's go to a file, and a GPU's
            saved activations to host memory and then the file. Pass `True`, or a folder.
        release: `"locals"` releases the tensors that only the block's variables hold. `"all"` also
            releases those stored elsewhere, except training state. `"none"` releases nothing.
        free_graphs: Also free the autograd graph behind each tensor that was stored outside the
            block, as by `losses.append(loss)`.
        dry_run: Release nothing and enforce no limit, but warn where a real run would have raised.
        profile: Record the line, module and role of each allocation, for `report()`.
    """

    __slots__ = ()

    def report(self) -> Report:
        """Returns a `Report` of what the peak was made of, during the block or after it.

        A decorated function has `report()` too, for its latest call. Without `profile=True`, this
        raises `ArenaError`.
        """
        return report_on(self)


native.construct_natively(arena)


class unscoped(Block):
    """A `with` block whose tensors and handles belong to no arena, and count in no limit."""

    __slots__ = ()

    def __init__(self) -> None:
        self._set_purpose(native.Purpose.UNSCOPED, False)


def keep(obj: _T) -> _T:
    """Protects the tensors, storages and handles in `obj` from every arena, and returns `obj`.

    They are not released or reported as leaks. Their bytes count in limits until they are freed.
    """
    if not is_dynamo_compiling():
        native.keep(obj)
    return obj


def release(obj: object) -> None:
    """Releases the tensors and closes the handles in `obj` now, whatever else refers to them.

    Using one afterwards raises `ReleasedError`. Releasing it again does nothing.
    """
    if not is_dynamo_compiling():
        native.release(obj)


def is_released(obj: object) -> bool:
    """Returns whether a tensor has been released, or a handle closed or transferred."""
    return native.is_released(obj)


def stats(device: devices.Device = "cpu") -> ProcessStats:
    """Returns the `ProcessStats` of everything that arenas created, with the bytes on `device`."""
    device = devices.resolve(device)
    figures = native.stats(device)
    figures["reserved_bytes"] += devices.cached_by_torch(device)
    return ProcessStats(**figures)


def trim() -> None:
    """Gives idle CPU memory back to the operating system now, and empties torch's CUDA caches."""
    native.trim()
    cuda_graphs.empty_cache()
