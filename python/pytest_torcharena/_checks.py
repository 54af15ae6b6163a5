"""What the markers put around one test."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import functools
import inspect
import time
import unittest
from collections.abc import Callable, Iterator
from typing import Any

import pytest
import torch

from torcharena import Budget, LeakError, Report, arena, keep, leak_check
from torcharena._callbacks.leaks import survivors
from torcharena._integrations.only_held import held_only_by


class Checks:
    def __init__(self, item: Any, leaks: pytest.Mark | None, limit: pytest.Mark | None) -> None:
        self._item, self._leaks, self._limit = item, leaks, limit

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """An arena covers one task, so for an async test it is opened in the test's own."""
        item = self._item
        function = item.obj if isinstance(item, pytest.Function) else None
        with pytest.MonkeyPatch.context() as patch:
            if isinstance(getattr(item, "instance", None), unittest.IsolatedAsyncioTestCase):
                patch.setattr(item, "obj", self._wrap(item.obj))
                patch.setitem(vars(item.instance), item.name, item.obj)
            elif inspect.iscoroutinefunction(function):
                patch.setattr(item, "obj", self._wrap(function))
            else:
                patch.setattr(item, "runtest", self._wrap(item.runtest))
            yield

    def _wrap(self, test: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self._around():
                return test(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            with self._around() as everywhere:
                result = await test(*args, **kwargs)
                if everywhere is not None and _bytes(everywhere):
                    await _let_go_of_last_await()
                return result

        return functools.wraps(test)(call_async if inspect.iscoroutinefunction(test) else call)

    @contextlib.contextmanager
    def _around(self) -> Iterator[Budget | None]:
        __tracebackhide__ = True
        if self._leaks is None:
            with self._limited():
                yield None
            return
        check = leak_check(*self._leaks.args, **self._leaks.kwargs)
        # The check sees this task alone. The budget also counts the tasks and threads it starts.
        with Budget(None) as everywhere, check:
            with self._limited():
                yield everywhere
            figures = check.stats
            if figures.born > figures.released or _bytes(everywhere):
                keep(held_only_by(self._held_by_pytest(), (pytest.Item, type(self._item.config))))
        if any(size > check.stats_on(it).live_bytes for it, size in _bytes(everywhere).items()):
            groups = [survivors(it) for it in everywhere._census()]
            title = "Tasks or threads that the test started left survivors."
            if (report := Report.of(title, groups, check._suppressions)).leaks:
                raise LeakError(report)

    @contextlib.contextmanager
    def _limited(self) -> Iterator[None]:
        if self._limit is None:
            yield
            return
        size = memory_limit(*self._limit.args, **self._limit.kwargs)
        with arena(self._item.name, limit=size, release="none"):
            yield

    def _held_by_pytest(self) -> list[object]:
        """What pytest lets go of, or puts back, at teardown."""
        item = self._item
        instance = getattr(item, "instance", None)
        held = [instance, getattr(instance, "__dict__", None), item.user_properties]
        held += item.session._setupstate.stack.get(item, ([],))[0]  # its finalizers
        if logs := item.config.pluginmanager.get_plugin("logging-plugin"):
            held += [*logs.caplog_handler.records, *logs.report_handler.records]
        if doctest := getattr(item, "dtest", None):
            held += [doctest.globs, getattr(builtins, "_", None)]
        for fixture in getattr(item, "funcargs", {}).values():
            if isinstance(fixture, pytest.WarningsRecorder):
                held += fixture.list
            elif isinstance(fixture, pytest.MonkeyPatch):
                held += [getattr(owner, name, None) for owner, name, _ in fixture._setattr]
                held += [mapping.get(key) for mapping, key, _ in fixture._setitem]
        return held


async def _let_go_of_last_await() -> None:
    """Its result is held by the callback that woke the test, and briefly by a worker thread."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:  # Trio
        return
    time.sleep(0.02)  # The test may have stopped the loop's clock.
    next_turn = loop.create_future()
    loop.call_soon(next_turn.set_result, None)
    await next_turn


def memory_limit(size: Any) -> Any:
    """The marker's signature, so that an error in its arguments has its name."""
    return size


def _bytes(budget: Budget) -> dict[str, int]:
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    devices = ["cpu", *(f"cuda:{it}" for it in range(gpus))]
    live = {device: budget.stats_on(device).live_bytes for device in devices}
    return {device: size for device, size in live.items() if size}
