"""What the actions share: checks, and a second thread to race with."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import torch


class WrongValue(Exception):
    pass


def check(holds, what):
    if not holds:
        raise WrongValue(what)


def check_same(tensors, expected, what):
    check(all(torch.equal(a, b) for a, b in zip(tensors, expected, strict=True)), what)


@contextlib.contextmanager
def raises(kind):
    try:
        yield
    except kind:
        return
    raise WrongValue(f"no {kind.__name__} was raised")


@contextlib.contextmanager
def meanwhile(work):
    """Runs `work` on another thread during the block, and passes on what it raises."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        yield
        result.result()


def pause(random):
    time.sleep(random.choice([0, 1e-5, 1e-4, 1e-3, 5e-3]))
