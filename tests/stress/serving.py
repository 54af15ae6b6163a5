"""Budgets and shared models, which all threads use at once."""

import asyncio
import collections
import contextlib
import threading

import torch
from checks import check, meanwhile, pause, raises

from torcharena import Budget, ReleasedError, arena, is_released, share, unscoped

KIB = 1 << 10
EVERYONE = Budget(1024 * KIB, name="everyone")


class Scale(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.weight = factor, torch.nn.Parameter(torch.full((5000,), float(factor)))

    def check(self):
        check((self.weight * 2).eq(self.factor * 2).all(), "the result of a borrowed model")


def fill_the_shared_budget(random):
    size, held = random.randrange(1, 64) * KIB, []
    with EVERYONE, Budget(size * 4 * 3) as own:
        with raises(torch.OutOfMemoryError):
            for value in range(4):
                held.append(torch.empty(size).fill_(value))
                pause(random)
        check(own.stats.live_bytes == len(held) * size * 4, "a request's bytes")
    check(EVERYONE.stats.peak_bytes <= 1024 * KIB, "the shared budget's peak is within its limit")
    check(all(it.eq(value).all() for value, it in enumerate(held)), "tensors from before a refusal")
    held.clear()
    check(own.stats.live_bytes == 0, "a budget's bytes are refunded after its block")


def follow_a_request(random):
    size = random.randrange(1, 256) * KIB

    def work():
        with arena():
            fits = torch.empty(size // 4)
        with raises(torch.OutOfMemoryError):
            torch.empty(size)

    async def handle():
        with budget:
            await asyncio.gather(asyncio.wait_for(asyncio.to_thread(work), 60), asyncio.sleep(0))
        torch.empty(size)

    budget = Budget(size * 2)
    with meanwhile(budget.bind(work)):
        asyncio.run(handle())
    check(budget.stats.refusals == 2 and budget.stats.live_bytes == 0, "a budget's figures")


# Each is used by every thread that finds it here, until the thread that made it closes it.
SERVED = collections.deque(maxlen=1)


def swap_a_shared_model(random):
    def serve():
        while not done.is_set():
            with shared.borrow() as model:
                model.check()

    with arena(release="none"):
        models = [Scale(it) for it in range(random.randrange(2, 6))]
    done = threading.Event()
    with unscoped(), share(models[0]) as shared, meanwhile(serve):
        SERVED.append(shared)
        for model in models[1:]:
            pause(random)
            shared.replace(model)
        done.set()
    for _ in range(60_000):  # other threads may still be borrowing
        if all(is_released(it.weight) for it in models):
            return
        threading.Event().wait(1e-3)
    check(False, "each shared model closes after its last borrow")


def borrow_anothers_model(random):
    with contextlib.ExitStack() as stack:
        try:
            model = stack.enter_context(SERVED[0].borrow())
        except (IndexError, ReleasedError):
            return
        pause(random)
        model.check()


ACTIONS = [fill_the_shared_budget, follow_a_request, swap_a_shared_model, borrow_anothers_model]
