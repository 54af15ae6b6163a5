"""Runs a function inside a budget, and also the coroutine or generator that it returns."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any

from .._loader.extension import native

_Function = Callable[..., Any]


def bind(budget: native.Budget, fn: _Function) -> _Function:
    """The result is the same kind of function as `fn`, since frameworks go by that."""
    for is_function, _, wrap in _KINDS:
        if is_function(fn):
            return wrap(budget, fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        with budget:
            result = fn(*args, **kwargs)
        # A decorator or a `__call__` can hide the kind.
        for _, is_result, wrap in _KINDS:
            if is_result(result):
                return wrap(budget, lambda: result)()
        return result

    return call


def _coroutine(budget: native.Budget, fn: _Function) -> _Function:
    async def call(*args: Any, **kwargs: Any) -> Any:
        with budget:
            return await fn(*args, **kwargs)

    return call


def _generator(budget: native.Budget, fn: _Function) -> _Function:
    """Enters for each step, so that the budget does not cover the consumer in between."""

    def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        items = fn(*args, **kwargs)
        step = functools.partial(items.send, None)
        while True:
            try:
                with budget:
                    # In a list, so that no variable holds it while the consumer has it.
                    item = [step()]
            except StopIteration as end:
                return end.value
            try:
                step = functools.partial(items.send, (yield item.pop()))
            except BaseException as error:
                step = functools.partial(items.throw, error)

    return generate


def _async_generator(budget: native.Budget, fn: _Function) -> _Function:
    """Enters once, since a task that it starts must stay covered between its steps."""

    async def generate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        with budget:
            items = fn(*args, **kwargs)
            step = items.asend(None)
            while True:
                try:
                    item = [await step]
                except StopAsyncIteration:
                    return
                try:
                    step = items.asend((yield item.pop()))
                except BaseException as error:
                    step = items.athrow(error)

    return generate


_KINDS: list[tuple[_Function, _Function, Callable[[native.Budget, _Function], _Function]]] = [
    (inspect.iscoroutinefunction, inspect.iscoroutine, _coroutine),
    (inspect.isgeneratorfunction, inspect.isgenerator, _generator),
    (inspect.isasyncgenfunction, inspect.isasyncgen, _async_generator),
]
