"""A handle closes once, on whichever thread has it."""

import collections
import contextlib
import threading

import torch
from checks import check, check_same, meanwhile, pause, raises
from training import DEPTHS, GRADIENTS, Model

from torcharena import ReleasedError, Resource, WrongThreadError, arena, is_released, own

TICKETS = collections.deque()


def close_a_model(random):
    depth = random.choice(DEPTHS)
    with arena(), own(Model(depth)) as model:
        model().backward()
        check_same(model.gradients(), GRADIENTS[depth], "the gradients of an owned model")
        weight = model.weights[0]
    check(is_released(weight), "a closed model's weight is released")


def close_a_model_in_use(random):
    with arena(release="none"):
        model = Model(random.choice(DEPTHS))
    expected, handle = model().item(), own(model)

    def serve():
        with raises(WrongThreadError):
            handle.value
        started.set()
        with contextlib.suppress(ReleasedError):
            while True:
                check(model().item() == expected, "the result of a model that was being closed")

    started = threading.Event()
    with meanwhile(serve):
        started.wait(60)
        pause(random)
        handle.close()


def close_resources(random):
    freed, addresses = [], list(range(1, random.randrange(2, 9)))
    with arena():
        resources = [Resource(address, freed.append, nbytes=100) for address in addresses]
        random.choice(resources).close()
    check(sorted(freed) == addresses, "each resource is freed once")


def transfer(random):
    value, freed = random.randrange(1, 100), []
    with arena():
        tensor, resource = own(torch.full((5000,), value)), Resource(value, freed.append)
        TICKETS.append((value, freed, tensor.transfer(), resource.transfer()))
    pause(random)
    claim(*TICKETS.popleft())  # often another thread's


def claim(value, freed, tensor_ticket, resource_ticket):
    with tensor_ticket.claim() as tensor:
        check(tensor.eq(value).all(), "a transferred tensor")
    check(not freed, "a resource stays open in transit")
    resource_ticket.claim().close()
    check(is_released(tensor) and freed == [value], "what was transferred closes once")


ACTIONS = [close_a_model, close_a_model_in_use, close_resources, transfer]
