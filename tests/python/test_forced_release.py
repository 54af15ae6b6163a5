"""A forced release knows which calls are using a tensor, and waits for those alone."""

import contextlib
import functools
import operator
import os
import threading
import time
import warnings

import pytest
import torch

from support import MIB, isolated, mebibytes, program, rounds, succeeds
from torcharena import ReleasedError, arena, is_released, release, stats

CALLS = {
    "direct": lambda x, callback: x.apply_(callback),
    "bound": lambda x, callback: [x.apply_][0](callback),
    "unbound": lambda x, callback: list(map(torch.Tensor.apply_, [x], [callback])),
    "partial": lambda x, callback: functools.partial(x.apply_, callback)(),
    "by name": lambda x, callback: operator.methodcaller("apply_", callback)(x),
}


def pooled(count):
    with arena(release="none"):
        return torch.ones(count)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("call", CALLS)
@isolated
def test_a_release_from_a_callback_waits_for_the_call_around_it(call, is_first):
    def callback(value):
        if not fresh:
            release(x)
            assert is_released(x) and stats().live_bytes == 4000
            fresh.append(pooled(1000))
        return 7.0

    is_first or release([])  # the first release starts the counting of calls
    x, fresh = pooled(1000), []
    CALLS[call](x, callback)
    assert fresh[0].sum() == 1000 and stats().live_bytes == 4000


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("call", CALLS)
@isolated
def test_the_last_call_out_frees_the_memory_though_it_slept_and_proc_is_closed(call, is_first):
    def callback(value):
        inside.release(), go.wait()
        return 7.0

    is_first or release([])
    if os.getuid() == 0:
        os.setuid(65534)
    inside, go = threading.Semaphore(0), threading.Event()
    with arena(release="none") as block:
        x = torch.ones(1000)
    threads = [threading.Thread(target=CALLS[call], args=(x, callback)) for _ in range(2)]
    for thread in threads:
        thread.start(), inside.acquire()
    release(x)
    fresh = pooled(1000)
    assert block.stats.live_bytes == 4000
    go.set(), [thread.join() for thread in threads]
    assert fresh.sum() == 1000 and block.stats.live_bytes == 0


@pytest.mark.parametrize("use", [operator.getitem, lambda x, index: operator.setitem(x, index, 7)])
def test_indexing_counts_as_a_call(use):
    class Index:
        def __index__(self):
            release(x)
            during.append(block.stats.live_bytes)
            return 0

    during = []
    with arena(release="none") as block:
        x = torch.ones(1000)
    use(x, slice(Index(), None))
    assert set(during) == {4000} and block.stats.live_bytes == 0


def test_a_call_keeps_its_exception_when_it_finishes_a_release():
    def callback(value):
        release(x)
        raise KeyError("mine")

    with arena(release="none") as block:
        x = torch.ones(1000)
    with pytest.raises(KeyError, match="mine"):
        x.apply_(callback)
    assert block.stats.live_bytes == 0


@isolated
def test_the_first_release_is_not_held_up_by_a_thread_that_only_has_the_tensor():
    def wait(tensors):
        for _ in tensors:
            inside.set(), go.wait()

    inside, go, x = threading.Event(), threading.Event(), pooled(1000)
    thread = threading.Thread(target=wait, args=([torch.ones(1), x],), daemon=True)
    thread.start(), inside.wait()
    release(x)
    assert stats().live_bytes == 0


@isolated
def test_a_suspended_greenlet_holds_up_a_release():
    from greenlet import getcurrent, greenlet

    def pause(value):
        if not fresh:
            main.switch()
        return 7.0

    release([])  # its stack cannot be read, so its call must begin after the counting
    main, x, fresh = getcurrent(), pooled(1000), []
    other = greenlet(functools.partial(x.apply_, pause))
    other.switch()
    release(x)
    fresh.append(pooled(1000))
    other.switch()
    assert fresh[0].sum() == 1000 and stats().live_bytes == 4000


@isolated
def test_a_thread_that_computes_on_other_tensors_holds_up_nothing():
    def compute():
        while not done:
            busy.set(), square @ square

    square, busy, done = torch.ones(rounds(1500), rounds(1500)), threading.Event(), []
    thread = threading.Thread(target=compute)
    thread.start(), busy.wait()
    try:
        with arena(limit=MIB):
            for _ in range(20):
                release(mebibytes(1))
    finally:
        done.append(True), thread.join()


@isolated
def test_a_release_may_meet_another_thread_that_is_dropping_a_graph():
    def build_and_drop():
        while not done:
            with contextlib.suppress(ReleasedError):
                torch.cat(current[0])

    def leaves():
        return [torch.ones(1, requires_grad=True) for _ in range(30)]

    torch.set_num_threads(1)
    current, done, thread = [leaves()], [], threading.Thread(target=build_and_drop)
    thread.start()
    for _ in range(rounds(1500)):
        old, new = current[0], leaves()
        time.sleep(1e-5)
        release(old)
        current[0] = new
    done.append(True), thread.join()
    assert all(map(is_released, old))


@isolated
def test_a_forked_child_waits_for_no_call_of_a_thread_that_it_lacks():
    class Index:
        def __index__(self):
            inside.set(), go.wait()
            return 0

    inside, go, x = threading.Event(), threading.Event(), pooled(1000)
    thread = threading.Thread(target=lambda: x[Index() :].numel())
    thread.start(), inside.wait()
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        release(x)
        os._exit(stats().live_bytes != 0)
    go.set(), thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("setting", ["on", "off"])
def test_a_call_that_began_before_the_import_holds_up_a_release(setting):
    source = """
        import threading, torch, weakref
        inside, go = threading.Event(), threading.Event()
        def callback(value):
            inside.set(), go.wait()
            return 7.0
        x, unused = torch.ones(1000), torch.ones(1000)
        storages = [weakref.ref(it.untyped_storage()) for it in (x, unused)]
        thread = threading.Thread(target=x.apply_, args=(callback,))
        thread.start(), inside.wait()
        from torcharena import release, stats
        release([x, unused])
        during = [it() is None for it in storages]
        go.set(), thread.join(), stats()
        print(during, storages[0]())
    """
    assert succeeds(program(source, TORCHARENA=setting)) == "[False, True] None\n"


@isolated
def test_threads_that_come_and_go_do_not_disturb_a_look_at_the_stacks():
    def come_and_go():
        while not done:
            thread = threading.Thread(target=int)
            thread.start(), thread.join()

    done, stored = [], []
    starter = threading.Thread(target=come_and_go)
    starter.start()
    try:
        for _ in range(300):
            with arena(release="all"):
                stored.append(torch.ones(1))
    finally:
        done.append(True), starter.join()
    assert all(map(is_released, stored))


@pytest.mark.parametrize(
    "work",
    [
        "Resource(1, pause).close()",
        "with arena(): resource = Resource(1, pause)",
        "with arena(): x = torch.ones(1); x.note = Slow()",
        "with warnings.catch_warnings(action='always'): Resource(1, id)",
    ],
)
def test_a_daemon_thread_may_be_in_a_callback_at_exit(work):
    result = program(f"""
        import sys, threading, time, torch, warnings
        from torcharena import Resource, arena
        inside = threading.Event()
        def pause(*arguments, sleep=time.sleep):
            inside.set()
            while True:
                sleep(0.001)
        class Slow:
            __del__ = pause
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        def work():
            {work}
        sys.modules["slow_exit"], warnings.showwarning = SlowExit(), pause
        threading.Thread(target=work, daemon=True).start(), inside.wait()
    """)
    assert result.returncode == 0, result.stderr
