"""Threads, tasks, generators, signals and fork."""

import asyncio
import contextlib
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, on_a_thread, rounds
from torcharena import ReleasedError, Resource, arena, is_released, own, release, stats


def in_threads(*functions):
    threads = [threading.Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def test_an_arena_ignores_what_another_thread_makes():
    with arena(release="all") as block:
        theirs = on_a_thread(lambda: mebibytes(1))
    assert not is_released(theirs) and block.stats == (0, 0, 0, 0, 0, 0)


def test_a_limit_counts_what_a_task_makes_and_its_arena_still_releases_none_of_it():
    async def child():
        return mebibytes(1)

    async def parent():
        with arena(limit="2MiB", release="all") as block:
            theirs = await asyncio.create_task(child())
            also = await asyncio.to_thread(mebibytes, 1)
        return is_released(theirs) or is_released(also), block

    with arena(limit="2MiB") as outer:
        released, block = asyncio.run(parent())
    assert not released and block.stats.born == outer.stats.born == 0
    assert block.stats.peak_bytes == outer.stats.peak_bytes == 2 * MIB


@isolated
def test_200_interleaved_tasks_each_have_their_own():
    async def request(number):
        pauses, stored = random.Random(number), []
        with arena(
            limit=4 * number + 4096, release="all" if number % 10 == 0 else "locals"
        ) as block:
            mine = torch.full((number + 1,), 1.0)
            for _ in range(pauses.randrange(20)):
                await asyncio.sleep(0)
                with arena():
                    stored.append(mine.sum().item())
                    await asyncio.sleep(0)
            assert block.stats.live_bytes == 4 * (number + 1)
        assert is_released(mine) and block.stats.born == 1 and set(stored) <= {number + 1}

    async def serve():
        await asyncio.gather(*map(request, range(200)))

    asyncio.run(serve())
    assert stats().live_bytes == 0


def counting(blocks, seen):
    with arena(limit=1000, release="all") as block:
        blocks.append(block)
        while True:
            seen.append(torch.ones(1))
            yield


def test_a_suspended_generators_arena_is_not_its_consumers():
    blocks, seen = [], []
    generator = counting(blocks, seen)
    next(generator)
    mine = mebibytes(1)
    with arena() as consumer:
        next(generator)
        local = torch.ones(1)
    assert is_released(local) and not any(map(is_released, seen))
    generator.close()
    assert all(map(is_released, seen)) and not is_released(mine)
    assert (blocks[0].stats.born, consumer.stats.born) == (2, 1)


@isolated
def test_generators_close_out_of_order_and_on_other_threads():
    order, runs = random.Random(0), []
    for _ in range(60):
        blocks, seen = [], []
        runs.append((counting(blocks, seen), seen))
        (on_a_thread if order.random() < 0.5 else lambda step: step())(lambda: next(runs[-1][0]))
    order.shuffle(runs)
    while runs:
        generator, seen = runs.pop()
        on_a_thread(generator.close) if order.random() < 0.5 else generator.close()
        assert is_released(seen[0]) and not any(is_released(other[0]) for _, other in runs)
    assert stats().live_bytes == 0 and mebibytes(1).numel()


@isolated
def test_threads_may_end_inside_an_arena():
    blocks, tensors = [], []

    def abandon():
        blocks.append(arena(limit=MIB, release="all").__enter__())
        tensors.append(torch.ones(100))

    for _ in range(20):
        in_threads(*[abandon] * 5)
    assert on_a_thread(lambda: mebibytes(2).numel()) and all(x.sum() == 100 for x in tensors)
    for block in blocks:
        block.__exit__(None, None, None)
    assert all(map(is_released, tensors))


@isolated
def test_1000_interrupts_leave_no_arena_open():
    def work():
        while True:
            with arena(limit=1000):
                x = torch.ones(4)
                with arena():
                    y = x + 1

    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays, interrupts = random.Random(0), []
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 5e-4))
            work()
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)  # its frames would keep an open arena from being dropped
            assert torch.empty(1000).numel()
    assert len(interrupts) == 1000


@isolated
def test_fork_under_load_gives_a_child_with_no_arena_and_no_inherited_free():
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.set_num_threads(1)
    stop, freed = threading.Event(), []

    def churn():
        while not stop.is_set():
            with arena():
                blocks = [torch.empty(size) for size in (10, 5000, 300_000) * 5]

    def fork():
        with arena(limit=MIB):
            inherited, resource = torch.ones(4), Resource(1, freed.append)
            child = os.fork()
            if child == 0:
                outside = mebibytes(2)
                with arena():
                    own_local = mebibytes(2)
        if child == 0:
            resource.close()
            os._exit(int(bool(freed) or is_released(inherited) or not is_released(own_local)))
        assert os.waitpid(child, 0)[1] == 0 and freed.pop() == 1

    def fork_often():
        try:
            for _ in range(60):
                fork()
        finally:
            stop.set()

    in_threads(churn, churn, fork_often)


@isolated
def test_every_free_runs_once_on_its_own_thread_while_another_collects():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ResourceWarning)
    gc.freeze(), gc.disable()
    stop, frees, worker = threading.Event(), [], []

    def collect():
        while not stop.is_set():
            gc.collect()
            time.sleep(0)

    def serve():
        worker.append(threading.get_ident())
        layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
        with own(nn.Sequential(*layers).eval()) as model, torch.no_grad():
            image = torch.rand(1, 3, 32, 32)
            expected = model(image)
            for number in range(1, rounds(1000) + 1):
                with arena():
                    cycle = [Resource(number, lambda it: frees.append((it, threading.get_ident())))]
                    cycle.append(cycle)
                    assert torch.equal(model(image), expected)
                    del cycle
        stop.set()
        collector.join()
        on_a_thread(gc.collect)

    collector = threading.Thread(target=collect)
    collector.start()
    in_threads(serve)
    assert sorted(frees) == [(number, worker[0]) for number in range(1, rounds(1000) + 1)]


def by_all(make, ready):
    with arena(release="all"):
        ready(make())


def by_release(make, ready):
    with arena(release="none"):
        tensor = make()
    ready(tensor)
    release(tensor)


def by_close(make, ready):
    with arena(release="none"):
        tensor = make()
    with own(tensor):
        ready(tensor)


@pytest.mark.parametrize("force", [by_all, by_release, by_close])
@isolated
def test_a_forced_release_under_another_threads_call_is_right_or_raises(force):
    torch.set_num_threads(1)
    sys.setswitchinterval(1e-5)
    count, tries, shared, values = 40_000, rounds(10_000), [], set()
    direct = [lambda x: x.sum(), lambda x: torch.sum(x), lambda x: (x + 1).mean() * count / 2]
    indirect = [lambda x: sum(map(torch.Tensor.sum, [x])), lambda x: x.sum(*())]
    uses, spared = direct + indirect, set()
    started, finished, go = (threading.Semaphore(0) for _ in range(3))
    forced = threading.Event()

    def use():
        for call in itertools.islice(itertools.cycle(uses), tries):
            go.acquire()
            started.release()
            with contextlib.suppress(ReleasedError):
                while not forced.is_set():
                    values.add(float(call(shared[0])))
            if not is_released(shared[0]):
                spared.add(call)
            finished.release()

    def ready(tensor):
        shared[:] = [tensor]
        go.release(), started.acquire()

    threading.Thread(target=use, daemon=True).start()
    for _ in range(tries):
        force(lambda: torch.ones(count), ready)
        with arena():
            torch.zeros(count)  # would overwrite a block that was freed too early
        forced.set()
        assert finished.acquire(timeout=60)
        forced.clear()
    time.sleep(0.1)
    assert values == {count}
    # "all" cannot tell an indirect call's native copy from a view or a graph.
    assert spared <= set(indirect if force is by_all else ())
    assert stats().live_bytes == (0 if is_released(shared[0]) else 4 * count)


@isolated
def test_memory_that_a_call_was_using_goes_at_the_next_call_into_the_library():
    inside, leave, results = threading.Event(), threading.Event(), []

    def pause(tensor):
        inside.set(), leave.wait()
        return tensor

    def use():
        with torch.autograd.graph.saved_tensors_hooks(pause, lambda it: it):
            results.append(x.mul(torch.ones(1, requires_grad=True)).sum().item())
        done.set(), threading.Event().wait()

    done = threading.Event()
    with arena(release="none"):
        x = mebibytes(1)
    threading.Thread(target=use, daemon=True).start()
    inside.wait()
    release(x)
    assert is_released(x) and stats().live_bytes == MIB
    leave.set(), done.wait(), time.sleep(0.1)
    assert results == [MIB // 4] and stats().live_bytes == 0


@isolated
def test_idle_and_busy_threads_do_not_hold_up_a_close():
    def spin():
        while True:
            pass

    for target in (threading.Event().wait, lambda: time.sleep(1000), spin):
        threading.Thread(target=target, daemon=True).start()
    with arena(release="none"):
        model = nn.Linear(1024, 1024)
    own(model).close()
    assert stats().live_bytes == 0
