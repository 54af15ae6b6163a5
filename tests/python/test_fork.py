"""The child of a `fork` can use the pool, whatever the parent's other threads were doing."""

import contextlib
import operator
import os
import signal
import threading
import time
import traceback
from functools import partial

import pytest
import torch

from support import MIB, isolated, mebibytes
from torcharena import _native, arena, stats, trim

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def succeeds_in_a_child(work, seconds=30):
    """False too if the child is still waiting for a lock after that many seconds."""
    if (child := os.fork()) == 0:
        try:
            signal.alarm(seconds)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def keep_allocating():
    def churn():
        while True:
            with arena(), arena():
                [torch.empty(100 * size) for size in range(1, 100)]

    threading.Thread(target=churn, daemon=True).start()


def use_an_arena():
    with arena() as block:
        torch.empty(9000), torch.empty(9)
    assert block.stats.peak_bytes == 4 * 9009


@isolated
def test_a_fork_may_race_with_the_first_arena():
    def race():
        keep_allocating()
        assert succeeds_in_a_child(use_an_arena)

    torch.set_num_threads(1)
    # Each trial needs a process in which nothing has been set up yet.
    assert all(succeeds_in_a_child(race, seconds=60) for _ in range(20))


@isolated
def test_a_fork_may_race_with_the_first_call_of_a_native_function():
    def race(call):
        def calls_with_no_python_between():
            with contextlib.suppress(TypeError):
                list(map(operator.call, [started.release, partial(sum, range(5_000_000)), call]))

        started = threading.Lock()
        started.acquire()
        threading.Thread(target=calls_with_no_python_between).start()
        # This thread goes on as soon as the other lets go of the GIL, and keeps it until the fork.
        started.acquire(), sum(range(50_000))
        assert succeeds_in_a_child(calls_with_no_python_between, seconds=10)

    calls = [
        _native.paging,
        _native.user_line,
        partial(_native.stats, "cpu"),
        partial(_native.stats, torch.device("cpu")),
        partial(_native.format_size, "a wrong type"),
    ]
    assert [it for it in calls if not succeeds_in_a_child(partial(race, it))] == []


@isolated
def test_a_child_frees_inherited_blocks_while_the_parent_allocates():
    def free_them():
        assert block.stats.live_bytes == MIB + 40
        inherited.clear()
        assert block.stats.live_bytes == 0
        use_an_arena()

    def fork_often():
        keep_allocating()
        assert all(succeeds_in_a_child(free_them) for _ in range(15))
        assert block.stats.live_bytes == MIB + 40

    torch.set_num_threads(1)
    inherited = []
    with arena() as block:
        inherited += [mebibytes(1), torch.ones(10)]
    assert succeeds_in_a_child(fork_often, seconds=120)


@isolated
def test_a_child_gives_idle_memory_back_with_a_thread_of_its_own():
    def free_and_wait():
        trim()
        with arena():
            mebibytes(8)
        assert stats().reserved_bytes >= 8 * MIB
        while stats().reserved_bytes >= 8 * MIB:
            time.sleep(0.1)

    torch.set_num_threads(1)
    with arena():
        mebibytes(8)  # starts the parent's thread, which the child does not inherit
    assert succeeds_in_a_child(free_and_wait)
