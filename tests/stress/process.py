"""Forks, collections and trims, which can come at any point of another thread's work."""

import faulthandler
import gc
import os
import signal
import traceback

import torch
from checks import check

from torcharena import arena, is_released, release, trim


def count_ones(x):
    """A forked child does no more than this: another thread may have held one of torch's locks."""
    return (x + torch.ones(len(x))).sum().item() / 2


def warm_up():
    """An operator's first call takes a lock, which a fork must not find held."""
    count_ones(torch.ones(1))


def use_the_library(inherited, size):
    with arena(limit="16MiB"):
        x = torch.ones(size)
        check(count_ones(x) == count_ones(inherited) == size, "a sum in a forked child")
    release(inherited)
    check(is_released(x) and is_released(inherited), "a forked child releases")


def fork(random):
    size = random.randrange(1, 50_000)
    with arena(release="none"):
        inherited = torch.ones(size)
    if (child := os.fork()) == 0:
        try:
            gc.disable()  # a graph's destructor takes locks too
            faulthandler.register(signal.SIGALRM, chain=True)
            signal.alarm(60)
            use_the_library(inherited, size)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code:
        raise ChildProcessError("hung" if code == -signal.SIGALRM else f"ended with {code}")
    check(count_ones(inherited) == size, "a tensor that a forked child released")


def collect_garbage(random):
    with arena():
        cycle = [torch.ones(random.randrange(1, 50_000))]
        cycle.append(cycle)
        del cycle
    gc.collect(random.randrange(3))


def trim_the_pool(random):
    size = random.randrange(1, 500_000)
    with arena():
        x = torch.ones(size)
        trim()
        check(count_ones(x) == size, "a tensor that was alive during a trim")


ACTIONS = [fork, collect_garbage, trim_the_pool]
