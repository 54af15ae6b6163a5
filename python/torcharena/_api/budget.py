"""`Budget`: a limit that follows a request across tasks and threads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

from .._loader.extension import native
from . import binding, devices

_Function = TypeVar("_Function", bound=Callable[..., Any])


class BudgetStats(NamedTuple):
    """A budget's figures on one device, for all who have entered it.

    Attributes:
        live_bytes: The storage in use now.
        peak_bytes: The highest that `live_bytes` has been.
        refusals: How many allocations it has refused with `torch.OutOfMemoryError`.
    """

    live_bytes: int
    peak_bytes: int
    refusals: int


class Budget(native.Budget):
    """A memory limit that many requests can share. Unlike an arena, it releases nothing.

    `with budget:` covers the block, and the tasks, threads and executor jobs that it starts, until
    the block ends. It can be entered many times, on many threads at once, and all share its bytes.
    A tensor counts until it is freed, even after the block. Nested budgets and arenas all apply.

    Args:
        limit (int | str | Mapping | None): As for `arena`. With `None`, it only counts.
        name: Shown in errors.
    """

    __slots__ = ()

    @property
    def stats(self) -> BudgetStats:
        """The `BudgetStats` so far, for the CPU."""
        return self.stats_on("cpu")

    def stats_on(self, device: devices.Device) -> BudgetStats:
        """Returns the `BudgetStats` so far for `device`, such as `"cuda:0"`."""
        return BudgetStats(*self._stats(devices.resolve(device)))

    def bind(self, fn: _Function) -> _Function:
        """Returns a version of `fn` that runs inside the budget, wherever it is called.

        Use it for work that outlives the `with` block. `fn` can be a plain, `async` or generator
        function, decorated or not.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")

        return cast(_Function, functools.wraps(fn)(binding.bind(self, fn)))
