"""`Budget`: a limit that follows a request across tasks and threads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from .._loader.extension import native
from . import binding, devices

_Function = TypeVar("_Function", bound=Callable[..., Any])


class BudgetStats(NamedTuple):
    """What all the entries of a budget have used together, on one device."""

    live_bytes: int
    peak_bytes: int
    refusals: int


class Budget(native.Budget):
    """Counts and limits memory, and releases nothing.

    `with budget:` covers this task, and all that inherits its `contextvars` context, until the
    block ends. It may be entered many times, on many threads at once, and all share its bytes.

    Args:
        limit: As for `arena`. With `None` it only counts.
        name: Shown in errors.
    """

    __slots__ = ()

    @property
    def stats(self) -> BudgetStats:
        """The CPU's figures so far."""
        return self.stats_on("cpu")

    def stats_on(self, device: devices.Device) -> BudgetStats:
        """The figures for `device` so far."""
        return BudgetStats(*self._stats(devices.resolve(device)))

    def bind(self, fn: _Function) -> _Function:
        """`fn`, run inside the budget: for executors and plain threads, which inherit nothing."""
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")

        return cast(_Function, functools.wraps(fn)(binding.bind(self, fn)))
