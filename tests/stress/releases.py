"""A call whose tensor is released gets the right value or ReleasedError, and harms no other."""

import contextlib
import functools
import operator
import threading
import time

import torch
from checks import check, check_same, meanwhile, pause, raises
from training import DEPTHS, GRADIENTS, Model

from torcharena import ReleasedError, arena, is_released, release

# Each takes a tensor of ones, and gives a call that returns its length.
CALLS = [
    lambda x: lambda: x.sum(),
    lambda x: lambda: (x * x).sum(),
    lambda x: lambda: x.mul_(1).sum(),
    lambda x: lambda: x[:].sum(),
    lambda x: lambda: sum(x.tolist()),
    lambda x: lambda: torch.dot(x, x),
    lambda x: x.sum,
    lambda x: functools.partial(torch.Tensor.dot, x, x),
    lambda x: functools.partial(operator.matmul, x, x),
    lambda x: functools.partial(operator.methodcaller("count_nonzero"), x),
]


def pooled(size, value):
    with arena(release="none"):
        return torch.full((size,), float(value))


def release_by_adopting(x):
    with arena() as block:
        block.adopt(x)


def release_under_another_threads_call(random):
    size = 1 << random.randrange(4, 19)
    x = pooled(size, 1)
    call = random.choice(CALLS)(x)

    def use():
        with contextlib.suppress(ReleasedError):
            while True:
                check(call() == size, "the result of a call whose tensor was released")

    with meanwhile(use):
        pause(random)
        random.choice([release, release_by_adopting])(x)
        successor = pooled(size, 3)
    check(successor.eq(3).all(), "a tensor that was made after a release")


def apply(x, callback, directly):
    bound = x.apply_
    with contextlib.suppress(ReleasedError):
        x.apply_(callback) if directly else bound(callback)


def release_under_a_sleeping_callback(random):
    x, inside, resume = pooled(2048, 1), threading.Event(), threading.Event()

    def callback(value):
        if not inside.is_set():
            inside.set()
            resume.wait()
        return 7.0

    with meanwhile(functools.partial(apply, x, callback, directly=random.random() < 0.5)):
        try:
            inside.wait()
            time.sleep(random.choice([0, 0.02]))
            release(x)
            successor = pooled(2048, 3)
        finally:
            resume.set()
    check(successor.eq(3).all(), "a tensor that was made under another thread's callback")


def release_in_a_callback(random):
    x, successors = pooled(2048, 1), []

    def callback(value):
        if not successors:
            release(x)
            successors.append(pooled(2048, 3))
        return 7.0

    apply(x, callback, directly=random.random() < 0.5)
    check(is_released(x) and successors[0].eq(3).all(), "a tensor that was made in a callback")


def release_in_a_hook(random):
    depth = random.choice(DEPTHS)
    model = Model(depth)
    with arena(), contextlib.suppress(ReleasedError):
        loss = model()
        model.last.register_hook(lambda _: release([loss, model.last, model.batch]))
        loss.backward()
    check_same(model.gradients(), GRADIENTS[depth], "gradients after a release in a hook")


class ForgetsToKeep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with arena():
            y = x * 2
        return y


def hand_a_released_tensor_to_autograd(random):
    with raises(ReleasedError):
        ForgetsToKeep.apply(torch.ones(random.randrange(1, 9), requires_grad=True)).sum()


ACTIONS = [
    release_under_another_threads_call,
    release_under_a_sleeping_callback,
    release_in_a_callback,
    release_in_a_hook,
    hand_a_released_tensor_to_autograd,
]
