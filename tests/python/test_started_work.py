"""A limit covers the tasks, threads and jobs that its block starts, until the block ends."""

import _thread
import asyncio
import contextlib
import contextvars
import importlib.util
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
import torch

from support import MIB, isolated, mebibytes, on_a_thread
from torcharena import ArenaError, Budget, arena, is_released, keep, leak_check, unscoped

limits = pytest.mark.parametrize("limited", [Budget, arena], ids=["budget", "arena"])


def is_covered(*_):
    """By a limit of 1 MiB."""
    try:
        mebibytes(2)
    except torch.OutOfMemoryError:
        return True
    return False


async def awaiting(start):
    return await start()


async def call(function):
    return function()


def in_a_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start(), thread.join()
    assert "run" not in vars(thread)
    return results[0]


def in_a_subclass(function):
    class Worker(threading.Thread):
        def run(self):
            self.result = function()

    worker = Worker()
    worker.start(), worker.join()
    return worker.result


def in_a_bare_thread(function):
    results = queue.Queue()
    _thread.start_new_thread(lambda: results.put(function()), ())
    return results.get()


def in_a_thread_pool(function):
    with ThreadPool(1) as pool:
        job = lambda _: function()  # noqa: E731
        results = [pool.apply(function), *pool.map(job, [1]), *pool.imap(job, [1])]
    assert len({str(result) for result in results}) == 1
    return results[0]


def in_an_arena_of_its_own(function):
    with arena():
        return function()


WAYS = {
    "thread": in_a_thread,
    "subclass": in_a_subclass,
    "bare thread": in_a_bare_thread,
    "thread's thread": lambda it: in_a_thread(lambda: in_a_thread(it)),
    "executor": on_a_thread,
    "ThreadPool": in_a_thread_pool,
    "task": lambda it: asyncio.run(awaiting(lambda: asyncio.create_task(call(it)))),
    "to_thread": lambda it: asyncio.run(asyncio.to_thread(it)),
    "run_in_executor": lambda it: asyncio.run(
        awaiting(lambda: asyncio.get_running_loop().run_in_executor(None, it))
    ),
    "copied context": lambda it: contextvars.copy_context().run(it),
    "thread's own arena": lambda it: on_a_thread(lambda: in_an_arena_of_its_own(it)),
    "inner arena's thread": lambda it: in_an_arena_of_its_own(lambda: on_a_thread(it)),
}


@limits
@pytest.mark.parametrize("run", WAYS.values(), ids=WAYS)
def test_started_work_is_covered_unless_it_is_unscoped(limited, run):
    with limited(limit="1MiB") as block:
        assert run(is_covered)
        held = run(lambda: torch.ones(1000))
        assert block.stats.live_bytes >= held.nbytes
        with unscoped():
            assert not run(is_covered)
    assert not run(is_covered) and not is_released(held)


@limits
def test_a_refusal_on_another_thread_names_the_limit_and_the_lines(limited):
    with pytest.raises(torch.OutOfMemoryError, match=r'"step".* limit is 1\.0 MiB'):
        with limited(limit="1MiB", name="step"), arena("inner", limit="1GiB"):
            on_a_thread(lambda: mebibytes(2))


@limits
@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_pools_thread_is_covered_job_by_job(limited, kind):
    def send_from_outside():
        go.wait()
        answers.append(next(iter(pool.map(is_covered, [1]))))

    go, answers = threading.Event(), []
    outsider = threading.Thread(target=send_from_outside)
    outsider.start()
    with limited(limit="1MiB"):
        pool = kind(1)
        assert all(pool.map(is_covered, [1]))
        go.set(), outsider.join()
    with pool:
        assert answers == [False] and not any(pool.map(is_covered, [1]))
        with limited(limit="1MiB"):
            assert all(pool.map(is_covered, [1]))


@limits
def test_a_pools_callbacks_and_iterables_are_covered_as_their_sender_is(limited):
    def ask(pool):
        seen = list(pool.imap(bool, (is_covered() for _ in [0])))
        pool.apply_async(int, callback=lambda _: seen.append(is_covered())).wait()
        pool.map_async(len, [0], error_callback=lambda _: seen.append(is_covered())).wait()
        return seen

    with ThreadPool(1) as older, limited(limit="1MiB"), ThreadPool(1) as newer:
        assert ask(older) == ask(newer) == [True] * 3
        with unscoped():
            assert ask(newer) == [False] * 3


@limits
def test_work_that_outlives_a_block_is_left_with_the_limits_around_it(limited):
    go = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(lambda: go.wait() and is_covered())
        with limited(limit="3MiB"):
            with limited(limit="1MiB"):
                outliving = pool.submit(lambda: go.wait() and (is_covered(), mebibytes(4)))
            go.set()
            assert "limit is 3.0 MiB" in str(outliving.exception()) and not earlier.result()


@limits
def test_threads_of_one_block_share_its_bytes(limited):
    def fill(_):
        held = []
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(1 << 14))
        return held

    with limited(limit="4MiB") as block, ThreadPoolExecutor(4) as pool:
        everything = list(pool.map(fill, range(4)))
        assert sum(map(len, everything)) == 64 and block.stats.peak_bytes == 4 * MIB


@limits
def test_kept_tensors_count_until_they_are_freed(limited):
    kept = []
    with limited(limit="4MiB") as block:
        with pytest.raises(torch.OutOfMemoryError):
            while len(kept) < 10:
                with arena():
                    kept.append(keep(mebibytes(1)))
        assert len(kept) == 4 and block.stats.live_bytes == 4 * MIB
        kept.clear()
        assert block.stats.live_bytes == 0


def test_an_arena_that_callbacks_open_covers_threads_too():
    block = (lambda: arena(limit="1MiB").__enter__())()
    assert on_a_thread(is_covered)
    block.__exit__(None, None, None)
    assert not on_a_thread(is_covered)


def test_a_generators_arena_follows_its_work_and_leaves_its_consumer_alone():
    def chunks():
        with arena(limit="1MiB"):
            for _ in range(3):
                yield is_covered() and on_a_thread(is_covered)

    async def chunks_async():
        with arena(limit="1MiB"):
            yield await asyncio.to_thread(is_covered)

    async def consume():
        return [(it, is_covered(), on_a_thread(is_covered)) async for it in chunks_async()]

    items = chunks()
    assert next(items) and not any(run(is_covered) for run in WAYS.values())
    step = lambda: contextvars.Context().run(next, items, None)  # noqa: E731
    assert [on_a_thread(step) for _ in range(3)] == [True, True, None]
    assert asyncio.run(consume()) == [(True, False, False)]


def test_a_generators_own_arena_does_not_take_it_out_of_its_consumers_limit():
    def chunks():
        with arena():
            while True:
                yield is_covered()

    items = chunks()
    assert not next(items)
    with arena(limit="1MiB"):
        assert next(items)
    items.close()


def test_limits_come_back_when_unscoped_ends_out_of_turn():
    with Budget("1MiB"):
        hiding, inner = unscoped(), Budget(None)
        hiding.__enter__(), inner.__enter__()
        hiding.__exit__(None, None, None)
        assert is_covered()
        inner.__exit__(None, None, None)
        assert is_covered()


def test_thousands_of_limits_nest_and_each_holds():
    with contextlib.ExitStack() as stack:
        outermost = stack.enter_context(arena(limit="1MiB"))
        blocks, held = [], []
        for kind in [Budget, arena] * 1000:
            blocks.append(stack.enter_context(kind(limit="1GiB")))
            held.append(torch.empty(8, dtype=torch.uint8))
        assert is_covered() and on_a_thread(is_covered)
        assert [it.stats.live_bytes for it in blocks] == list(range(16000, 0, -8))
        with pytest.raises(torch.OutOfMemoryError, match="largest live lines"), arena(limit=8192):
            [torch.empty(1024) for _ in range(3)]
    assert outermost.stats.peak_bytes == 16000 + 8192


@pytest.mark.parametrize("make", [lambda: arena(profile=True), leak_check])
def test_arenas_that_watch_everything_nest_to_a_stated_depth(make):
    with contextlib.ExitStack() as stack:
        for _ in range(32):
            stack.enter_context(make())
        with pytest.raises(ArenaError, match="inside 32 others"), make():
            pass
        with arena() as plain:
            torch.ones(1)
    assert plain.stats.born == 1


@pytest.mark.skipif(not importlib.util.find_spec("fastapi"), reason="it needs FastAPI")
@limits
@isolated
def test_a_response_that_streams_behind_http_middleware_is_covered_until_it_is_sent(limited):
    import fastapi
    import httpx

    app, sent, later = fastapi.FastAPI(), asyncio.Event(), []

    @app.middleware("http")
    async def limit(request, call_next):
        with limited(limit="1MiB"):
            return await call_next(request)

    async def afterwards():
        await sent.wait()
        return is_covered()

    @app.get("/{kind}")
    async def stream(kind: str):
        async def chunks_async():
            for _ in range(3):
                await asyncio.sleep(0.01)
                yield str(int(is_covered()))

        later.append(asyncio.create_task(afterwards()))
        chunks = (str(int(is_covered())) for _ in range(3))
        return fastapi.responses.StreamingResponse(chunks if kind == "plain" else chunks_async())

    async def main():
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
        replies = [await client.get("/plain"), *await asyncio.gather(client.get("/async"))]
        sent.set()
        return [it.text for it in replies], await asyncio.gather(*later)

    assert asyncio.run(main()) == (["111", "111"], [False, False])


@limits
def test_the_threads_that_load_a_pretrained_model_are_covered(limited, tmp_path):
    pytest.importorskip("transformers")
    from support import tiny_llama

    model = tiny_llama()
    model.save_pretrained(tmp_path)
    size = sum(it.numel() for it in model.parameters()) * 8
    with limited(limit="1GiB") as block:
        loaded = type(model).from_pretrained(tmp_path, dtype=torch.float64)
        assert block.stats.live_bytes >= size
    with pytest.raises(torch.OutOfMemoryError), limited(limit=size // 2):
        type(model).from_pretrained(tmp_path, dtype=torch.float64)
