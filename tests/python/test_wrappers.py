"""Arenas behind wrappers and decorators, and what `keep` and `escape` search."""

import asyncio
import collections
import contextlib
import dataclasses
import inspect
import types

import pytest
import torch
from torch import nn

from support import place
from torcharena import ArenaError, ReleasedError, arena, is_released, keep


@contextlib.contextmanager
def generated():
    with arena() as block:
        yield block


@contextlib.contextmanager
def generated_twice():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context(generated())


class Derived(arena):
    def __init__(self, label="derived"):
        super().__init__(label)
        self.label = label

    def __enter__(self):
        return super().__enter__()

    def __exit__(self, *exception):
        return super().__exit__(*exception)


class Composed:
    def _open(self):
        self.block = arena()
        return self.block.__enter__()

    def __enter__(self):
        return self._open()

    def __exit__(self, *exception):
        self.block.__exit__(*exception)


@pytest.mark.parametrize("wrapper", [generated, generated_twice, Derived, Composed])
@pytest.mark.parametrize("fails", [False, True])
def test_a_wrapper_counts_as_the_users_own_with(wrapper, fails):
    outer = []
    with contextlib.suppress(MemoryError):
        with wrapper():
            x = torch.ones(1)
            outer.append(torch.ones(1))
            if fails:
                raise MemoryError
    assert outer[0] == 1
    line = place(test_a_wrapper_counts_as_the_users_own_with, "with wrapper()")
    with pytest.raises(ReleasedError, match=f"released .*{line}"):
        x + 1


def test_an_exit_stack_counts_as_the_users_own_with():
    with contextlib.ExitStack() as stack:
        with torch.no_grad():
            stack.enter_context(arena())
        x = torch.ones(1)
    assert is_released(x)


def test_an_async_wrapper_counts_as_the_users_own_with():
    @contextlib.asynccontextmanager
    async def wrapper():
        with arena():
            await asyncio.sleep(0)
            yield

    async def run():
        async with wrapper():
            x = torch.ones(1)
            await asyncio.sleep(0)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(arena())
            y = torch.ones(1)
        return is_released(x), is_released(y)

    assert asyncio.run(run()) == (True, True)


def test_an_arena_of_separate_callbacks_has_no_locals():
    stack = contextlib.ExitStack()
    with torch.no_grad():
        block = stack.enter_context(arena())
        x = torch.ones(1)
    with contextlib.ExitStack() as unrelated:
        unrelated.callback(stack.close)
        y = torch.ones(1)
    assert x == y == 1 and block.stats.escaped == 2


def test_a_decorator_gives_each_call_an_arena_and_the_result_escapes():
    outer = []

    @arena(release="all")
    def step(depth):
        """Its doc."""
        outer.append(torch.ones(1))
        return {"result": step(depth - 1)["result"] + 1 if depth else torch.ones(1)}

    with arena():
        result = step(2)["result"]
        assert result == 3 and all(map(is_released, outer))
    assert is_released(result)
    assert step.__doc__ == "Its doc." and list(inspect.signature(step).parameters) == ["depth"]


def test_an_async_function_and_a_method_can_be_decorated():
    class Service:
        @Derived("mine")
        def method(self):
            return torch.ones(1)

        @arena(limit=100)
        async def wasteful(self):
            await asyncio.sleep(0)
            return torch.ones(100)

    assert Service().method() == 1 and inspect.iscoroutinefunction(Service.wasteful)
    with pytest.raises(torch.OutOfMemoryError, match=place(Service.wasteful, "@arena")):
        asyncio.run(Service().wasteful())


def test_a_generator_function_cannot_be_decorated():
    def plain():
        yield

    async def asynchronous():
        yield

    for function in (plain, asynchronous, torch.no_grad()(plain)):
        with pytest.raises(TypeError, match="generator function"):
            arena()(function)


@dataclasses.dataclass
class Batch:
    tensor: object

    @property
    def trap(self):
        raise AssertionError("a getter ran")


@dataclasses.dataclass(slots=True)
class Slotted:
    tensor: object


def in_a_module(tensor):
    module = nn.Sequential(nn.Identity())
    module[0].register_buffer("buffer", tensor)
    return module


def in_an_optimizer(tensor):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    optimizer.state["anything"] = {"momentum": tensor}
    return optimizer


def deep_and_cyclic(tensor):
    innermost = nest = [tensor]
    for _ in range(20_000):
        nest = [nest]
    innermost.append(nest)
    return nest


@pytest.mark.parametrize(
    "wrap",
    [
        Batch,
        Slotted,
        in_a_module,
        in_an_optimizer,
        deep_and_cyclic,
        lambda t: {t: None},
        lambda t: {"k": t}.values(),
        lambda t: collections.UserDict(k=t),
        lambda t: types.MappingProxyType({"k": (t,)}),
        lambda t: types.SimpleNamespace(k={t}),
    ],
)
def test_keep_and_escape_search_to_any_depth(wrap):
    with arena(release="all") as block:
        kept, handed = torch.ones(1), torch.ones(1)
        holder = wrap(kept)
        assert keep(holder) is holder
        block.escape(wrap(handed))
    assert kept == handed == 1 and block.stats.kept >= 1


@pytest.mark.parametrize(
    ("arguments", "error", "name"),
    [
        ({"name": 3}, TypeError, "name"),
        ({"name": print}, TypeError, r"@arena\(\)"),
        ({"release": "some"}, ValueError, "release"),
        ({"release": None}, TypeError, "release"),
        ({"dry_run": "no"}, TypeError, "dry_run"),
        ({"free_graphs": 1}, TypeError, "free_graphs"),
        ({"limit": True}, TypeError, "limit"),
        ({"limit": [1]}, TypeError, "limit"),
        *(({"limit": bad}, ValueError, "limit") for bad in (0, -1, 0.5, 2**70, "2Gb", "1,5G", "")),
        ({"limt": 1}, TypeError, "limt"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, name):
    with pytest.raises(error, match=name):
        arena(**arguments)


def test_misuse_of_an_arena_is_a_clear_error():
    block = arena()
    with pytest.raises(ArenaError, match="inside the arena's block"):
        block.escape([])
    with block, pytest.raises(ArenaError, match="only once"):
        block.__enter__()
    with pytest.raises(ArenaError, match="only once"), block:
        pass
    with pytest.raises(TypeError, match="obj"):
        is_released([])
