"""A step that has to spill gives the bits that it gives with no limit."""

import contextlib

import torch
from checks import check, check_same, meanwhile, pause, raises

from torcharena import arena, keep, unscoped

# Activations of less than a page, and of many.
ROWS, WIDTH, DEPTH = (100, 9001), 8, 16


class Step:
    def __init__(self, random):
        generator = torch.Generator().manual_seed(random.getrandbits(32))
        self.batch = torch.randn(random.choice(ROWS), WIDTH, generator=generator)
        self.weights = [
            torch.randn(WIDTH, WIDTH, generator=generator).requires_grad_() for _ in range(DEPTH)
        ]
        self.expected = self.gradients(self.forward())
        self.limit = random.randrange(7, 13) * self.batch.nbytes

    def forward(self):
        x = self.batch
        for weight in self.weights:
            x = (x @ weight).tanh()
        return x.sum()

    def gradients(self, loss, **options):
        return torch.autograd.grad(loss, self.weights, **options)

    def check_backward(self, loss, what, **options):
        check_same(self.gradients(loss, **options), self.expected, f"gradients {what}")


def spill(random):
    step = Step(random)
    options = {"release": random.choice(["locals", "all"]), "free_graphs": random.random() < 0.5}
    for _ in range(2):
        with arena(limit=step.limit, spill=True, **options) as block:
            loss = step.forward()
            pause(random)
            step.check_backward(loss, "after spilling", retain_graph=True)
            step.check_backward(loss, "from a retained graph that spilled")
        check(block._spilled() and block.stats.peak_bytes <= step.limit, "a limit that spills")


def spill_under_backward(random):
    step = Step(random)

    def backward():
        with unscoped():  # or it would share the limit that the loop below fills
            step.check_backward(loss, "while their arena makes room")

    with arena(limit=step.limit, spill=True):
        loss = keep(step.forward())
        with meanwhile(backward):
            for _ in range(5):
                with contextlib.suppress(torch.OutOfMemoryError):
                    torch.empty(step.limit * 3 // 4, dtype=torch.uint8)
                pause(random)


def spill_and_give_up(random):
    step = Step(random)
    random.choice(step.weights).register_hook(lambda gradient: 1 / 0)
    with raises(ZeroDivisionError), arena(limit=step.limit, spill=True):
        step.forward().backward()


ACTIONS = [spill, spill_under_backward, spill_and_give_up]
