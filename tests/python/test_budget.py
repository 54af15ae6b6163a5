"""`Budget`. The work that any limit follows is in `test_started_work.py`."""

import asyncio
import contextlib
import contextvars
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import MIB, isolated, mebibytes, on_a_thread
from torcharena import ArenaError, Budget, arena, is_released, unscoped


def work():
    mebibytes(2)


def is_covered():
    """Inside a budget of 1 MiB."""
    with contextlib.suppress(torch.OutOfMemoryError):
        return bool(work())
    return True


def test_it_counts_limits_and_releases_nothing():
    with Budget("3MiB", name="request") as budget:
        x = mebibytes(2)
        with pytest.raises(torch.OutOfMemoryError, match=r'budget "request".*test_budget\.py'):
            work()
    assert not is_released(x) and budget.stats == (2 * MIB, 2 * MIB, 1)
    work()
    del x
    assert budget.stats.live_bytes == 0 and budget.stats_on("cuda:3") == (0, 0, 0)


def test_it_covers_no_other_task_and_nothing_after_its_block():
    async def later(go):
        await go.wait()
        return is_covered()

    async def main():
        go = asyncio.Event()
        sibling = asyncio.create_task(later(go))
        with Budget("1MiB"):
            go.set()
            assert not await sibling
            outliving = asyncio.create_task(later(go))
        assert not await outliving

    asyncio.run(main())


def test_it_is_found_among_any_number_of_context_variables():
    def crowd():
        with Budget("1MiB"):
            for number in range(2000):
                contextvars.ContextVar(f"v{number}").set([number])
                assert number % 100 or is_covered()
            inherited = contextvars.copy_context()
            assert on_a_thread(lambda: inherited.run(is_covered))
            assert not on_a_thread(lambda: contextvars.Context().run(is_covered))
            # A context that is only a value in this one is not this one.
            holder = contextvars.Context()
            holder.run(contextvars.ContextVar("held").set, inherited)
            assert not holder.run(is_covered)

    contextvars.Context().run(crowd)


def test_nested_budgets_and_arenas_all_apply_and_a_refusal_charges_none():
    outer, inner = Budget("4MiB"), Budget("8MiB")
    with outer, inner, outer, arena(limit="6MiB") as block:
        held = mebibytes(3)
        with pytest.raises(torch.OutOfMemoryError, match=r"4\.0 MiB"):
            work()
    assert (outer.stats, inner.stats) == ((0, 3 * MIB, 1), (0, 3 * MIB, 0))
    assert block.stats.peak_bytes == 3 * MIB


def test_unscoped_leaves_it_but_one_inside_unscoped_applies():
    with Budget("1MiB") as budget:
        held = []
        with unscoped():
            held.append(mebibytes(2))
            with Budget("1MiB"):
                assert is_covered()
        assert budget.stats.live_bytes == 0 and is_covered()


def test_threads_share_its_bytes_and_never_pass_it():
    budget = Budget("8MiB")

    def serve(seed):
        choices = random.Random(seed)
        for _ in range(200):
            with contextlib.suppress(torch.OutOfMemoryError), budget, arena():
                held = [torch.empty(choices.randrange(1 << 19)) for _ in range(5)]

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(serve, range(6)))
    live, peak, refusals = budget.stats
    assert live == 0 and 6 * MIB < peak <= 8 * MIB and refusals > 0


def test_each_exit_ends_its_own_entry():
    budget, has_left = Budget("1MiB"), threading.Event()

    @contextlib.contextmanager
    def wrapped():
        with budget:
            yield

    def stay(enter, entered):
        with contextlib.ExitStack() as stack:
            stack.enter_context(enter())
            entered.set()
            has_left.wait()
            return is_covered()

    for enter in wrapped, lambda: budget:
        has_left.clear()
        with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
            stack.enter_context(enter())
            staying = pool.submit(stay, enter, entered := threading.Event())
            entered.wait()
            stack.close()
            is_left = not is_covered()
            has_left.set()
        assert is_left and staying.result()
    with pytest.raises(ArenaError, match="not been entered"):
        budget.__exit__(None, None, None)


def test_bind_covers_each_kind_of_function():
    def chunks():
        yield is_covered()
        yield is_covered()

    async def answer():
        return is_covered()

    async def chunks_async():
        yield is_covered()

    async def collect(items):
        return [item async for item in items]

    bind = Budget("1MiB").bind
    assert on_a_thread(bind(is_covered)) and asyncio.run(bind(answer)())
    assert list(bind(chunks)()) == [True, True]
    assert asyncio.run(collect(bind(chunks_async)())) == [True]
    with pytest.raises(TypeError, match="callable"):
        bind(3)


def test_a_generator_stays_covered_when_each_step_has_a_fresh_context():
    def stream():
        with Budget("1MiB"):
            for _ in range(3):
                yield is_covered()

    chunks = stream()
    step = lambda: contextvars.Context().run(next, chunks, None)  # noqa: E731
    assert [on_a_thread(step) for _ in range(4)] == [True, True, True, None]


@pytest.mark.parametrize("kind", [Budget, arena])
def test_one_that_a_context_manager_enters_in_a_throwaway_context_is_an_error(kind):
    @contextlib.contextmanager
    def dependency():
        with kind(limit="1MiB"):
            yield

    manager = dependency()
    contextvars.copy_context().run(manager.__enter__)
    with pytest.raises(ArenaError, match="async def"):
        contextvars.copy_context().run(manager.__exit__, None, None, None)


@isolated
def test_a_forked_child_is_covered_only_by_what_it_enters():
    with Budget("1MiB") as budget:
        if (child := os.fork()) == 0:
            was_covered = is_covered()
            with budget:
                os._exit(was_covered or not is_covered())
        assert os.waitpid(child, 0)[1] == 0


def test_bind_covers_work_that_a_decorator_or_a_callable_object_hides():
    async def in_coroutine():
        work()

    def in_generator():
        yield work()

    async def in_async_generator():
        yield work()

    async def first(items):
        await anext(items)

    runs = {in_coroutine: asyncio.run, in_generator: next}
    runs[in_async_generator] = lambda items: asyncio.run(first(items))
    for function, run in runs.items():
        with pytest.raises(torch.OutOfMemoryError):
            run(Budget(MIB).bind(lambda: function())())


def test_bound_generators_keep_their_protocol_and_leave_their_consumer_alone():
    def echo():
        try:
            yield (yield "ready")
        except ValueError:
            yield "handled"
        return "done"

    async def echo_async():
        try:
            yield (yield "ready")
        except ValueError:
            yield "handled"

    async def converse(items):
        said = [await anext(items), await items.asend(5), await items.athrow(ValueError())]
        await items.aclose()
        return said

    items = Budget(MIB).bind(echo)()
    assert [next(items), work(), items.send(5)] == ["ready", None, 5]
    assert items.throw(ValueError()) == "handled"
    with pytest.raises(StopIteration, match="done"):
        next(items)
    assert asyncio.run(converse(Budget(MIB).bind(echo_async)())) == ["ready", 5, "handled"]


def test_reading_a_size_runs_no_python_code_that_could_swallow_an_interrupt():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        Budget("1MiB"), Budget(5)
    finally:
        sys.setprofile(None)
    assert "__instancecheck__" not in calls
