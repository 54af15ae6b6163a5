"""Training under each kind of arena gives the bits that it gives under none."""

import contextlib
import queue

import torch
from checks import check, check_same, meanwhile, pause, raises
from torch import nn
from torch.utils.checkpoint import checkpoint

from torcharena import ReleasedError, arena

DEPTHS, WIDTH, STEPS = (2, 8, 24), 16, 3
TRAINED, GRADIENTS = {}, {}


class Model(nn.Module):
    def __init__(self, depth):
        super().__init__()
        generator = torch.Generator().manual_seed(depth)
        self.batch = torch.randn(32, WIDTH, generator=generator)
        self.weights = nn.ParameterList(
            torch.randn(WIDTH, WIDTH, generator=generator) / 4 for _ in range(depth)
        )

    def forward(self):
        x = self.batch
        for weight in self.weights:
            x = (x @ weight).tanh()
        self.last = x  # a graph that reports and `release="all"` can reach
        return x.square().mean()

    def gradients(self):
        return [weight.grad for weight in self.weights]


def trained(depth, scope, forward=Model.__call__):
    model = Model(depth)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(STEPS):
        with scope():
            loss = forward(model)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


def compute_expected():
    """Runs before the first arena opens, so this is stock PyTorch."""
    for depth in DEPTHS:
        TRAINED[depth] = trained(depth, contextlib.nullcontext)
        model = Model(depth)
        model().backward()
        GRADIENTS[depth] = model.gradients()
    trained(min(DEPTHS), contextlib.nullcontext, checkpointed)  # it imports much on first use


def checkpointed(model):
    return checkpoint(model, use_reentrant=False, preserve_rng_state=False)


def check_training(random, forward=Model.__call__, **options):
    depth = random.choice(DEPTHS)
    weights = trained(depth, lambda: arena(**options), forward)
    check_same(weights, TRAINED[depth], f"the weights after training under {options}")


def train(random):
    check_training(random, release=random.choice(["locals", "none"]), limit="16MiB")


def train_with_checkpoints(random):
    check_training(random, checkpointed)


def train_releasing_all(random):
    check_training(random, release="all")


def train_freeing_graphs(random):
    check_training(random, free_graphs=True)


def free_a_stored_graph(random):
    model, losses = Model(random.choice(DEPTHS)), []
    with arena(free_graphs=True):
        losses.append(model())
    with raises(ReleasedError):
        losses[0].backward()
    check(losses[0] == model(), "the value of a loss whose graph was freed")


def free_the_graph_of_a_hooked_tensor(random):
    scale, stored = random.randrange(2, 100), []
    with arena(free_graphs=True):
        stored.append(torch.ones(1, requires_grad=True) * 2)
        stored[0].register_hook(lambda gradient: gradient * scale)
    with contextlib.suppress(ReleasedError):
        (gradient,) = torch.autograd.grad(stored[0] * 3, stored[0])
        check(gradient == 3 * scale, "a gradient that a survivor's hook scales")


def free_a_graph_under_backward(random):
    depth = random.choice(DEPTHS)
    model, losses = Model(depth), queue.SimpleQueue()

    def backward():
        with contextlib.suppress(ReleasedError):
            losses.get().backward()
            check_same(model.gradients(), GRADIENTS[depth], "gradients from another thread")

    with meanwhile(backward), arena(free_graphs=True):
        losses.put(model())
        pause(random)


ACTIONS = [
    train,
    train_with_checkpoints,
    train_releasing_all,
    train_freeing_graphs,
    free_a_stored_graph,
    free_the_graph_of_a_hooked_tensor,
    free_a_graph_under_backward,
]
