"""Steps that leak in the ways that users report. Each applies the remedy named in `state.cure`."""

import atexit
import copy
import ctypes
import functools
import gc
import itertools
import traceback
import warnings

import torch
from torch import nn

from support import MIB
from torcharena import keep


def appends(state):
    state.items.append(state.block())
    if state.cure == "Drop":
        state.items.clear()
    if state.cure == "keep()":
        keep(state.items[-1])


def _stored(loss, cure):
    return loss.detach() if cure == ".detach()" else loss.item() if cure == ".item()" else loss


def stores_a_loss(state):
    state.items.append({"loss": _stored(state.loss(), state.cure)})


def sums_losses(state):
    state.total += _stored(state.loss(), state.cure)


def writes_into_a_slot(state):
    state.items = state.items or [torch.zeros(8, device=state.device)]
    state.items[0][state.number % 8] = _stored(state.loss(), state.cure)


def chains_a_buffer(state):
    if not state.items:
        state.items.append(nn.Sequential(nn.Identity()))
        state.items[0][0].register_buffer("level", torch.zeros((), device=state.device))
    layer = state.items[0][0]
    layer.level = 0.5 * layer.level + _stored(state.loss(), state.cure)


def stores_a_view(state):
    row = state.block()[:8]
    state.items.append(row.clone() if state.cure else row)


def deep_copies_a_view(state):
    row = state.block()[:8]
    state.items.append(row.clone() if state.cure else copy.deepcopy(row))


def stores_an_attached_view(state):
    row = (state.loss() * state.block(1))[:8]
    state.items.append(row.detach().clone() if state.cure else row)


def stores_an_array(state):
    row = state.block()[:8].numpy()
    state.items.append(row.copy() if state.cure else row)


def stores_errors(state):
    def fail():
        activation = state.block()
        raise KeyError

    try:
        fail()
    except KeyError as error:
        if state.cure == "clear_frames":
            traceback.clear_frames(error.__traceback__)
        state.items.append(repr(error) if state.cure == "its text" else error)


class Probe:
    def __init__(self, state):
        self.seen = state.block()

    def record(self, *arguments):
        pass


def forgets_hooks(state):
    state.items = state.items or [nn.Identity()]
    handle = state.items[0].register_forward_hook(Probe(state).record)
    if state.cure:
        handle.remove()


def registers_at_exit(state):
    atexit.register(callback := Probe(state).record)
    if state.cure:
        atexit.unregister(callback)


def caches_without_bound(state):
    if not state.items:
        cache = functools.lru_cache(maxsize=1 if state.cure == "maxsize" else None)
        state.items.append(cache(lambda key: state.block()))
    state.items[0](state.number)
    if state.cure == "cache_clear()":
        state.items[0].cache_clear()


def cycles_over_batches(state):
    if not state.items:
        source = (state.block() for _ in itertools.count())
        state.items.append(source if state.cure else itertools.cycle(source))
    next(state.items[0])


def makes_garbage(state):
    """A leak only while the collector is disabled."""
    cycle = [state.block()]
    if state.cure != "Break the cycle":
        cycle.append(cycle)
    del cycle
    if state.cure == "gc.collect()":
        gc.collect(0)


def leaves_gradients(state):
    leaf = torch.ones(1, device=state.device).expand(MIB).detach().requires_grad_()
    state.items.append(leaf)
    leaf.sum().backward()
    if state.cure:
        leaf.grad = None


def creates_gradient_graphs(state):
    leaf = state.block(2).requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        if state.cure == "torch.autograd.grad":
            torch.autograd.grad(leaf.square().sum(), leaf, create_graph=True)
        else:
            leaf.square().sum().backward(create_graph=True)
    if state.cure == ".grad to None":
        leaf.grad = None
    # A GPU's autograd thread lets go of one pass's results in its own time, but before the next.
    torch.ones((), device=leaf.device, requires_grad=True).neg().backward()


def lends_to_native_code(state):
    tensor = ctypes.py_object(state.block())
    ctypes.pythonapi.Py_IncRef(tensor)
    if state.cure:
        ctypes.pythonapi.Py_DecRef(tensor)


def fills_the_autocast_cache(state):
    """A leak only inside an outer autocast block."""
    image = torch.empty(MIB // 4, 4, device=state.device, requires_grad=True)
    with torch.autocast(image.device.type, cache_enabled=state.cure != "cache_enabled=False"):
        image @ torch.ones(4, 0, device=state.device)
    if state.cure == "torch.clear_autocast_cache()":
        torch.clear_autocast_cache()


def adds_adapters(state):
    state.items = state.items or [nn.ModuleDict()]
    adapters, name = state.items[0], f"user{state.number}"
    adapters[name] = nn.utils.skip_init(nn.Linear, MIB, 1, bias=False, device=state.device)
    with torch.no_grad():
        adapters[name](state.block())
    if state.cure:
        del adapters[name]


def logs_after_backward(state):
    """Only the graph's nodes stay, on the host's heap."""
    loss = state.items[0] if state.items else torch.ones((), device=state.device).requires_grad_()
    state.items = state.items or [loss]
    for _ in range(2000):
        loss = loss.view(())
    loss.backward()
    state.items.append(_stored(loss, state.cure))


def concatenates(state):
    logits = state.block().view(16, -1)
    part = logits.argmax(1) if state.cure else logits
    state.logits = torch.cat([state.logits, part]) if state.number else part


def copies_out_of_torch(state):
    torch.ones(1, device=state.device)
    state.items.append(b"." * (4 * MIB))
