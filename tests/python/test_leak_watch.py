"""Loops that leak are named once, and loops that do not are left in peace."""

import collections
import gc
import types
import warnings

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, place, tiny_llama
from torcharena import LeakWarning, arena, keep, stats

# The watch looks at no smaller growth, so a loop that stays below this cannot test it.
THRESHOLD = 32 * MIB


def watch(step, passes=60, **options):
    """Runs the passes at a line of their own, and returns the leak warnings and the most bytes."""
    state, levels = types.SimpleNamespace(items=[], total=0), []
    loop = "for _ in range(passes):\n with arena(**options) as block: step(state)\n"
    loop += " levels.append(stats()[1])\nassert block.stats.born, 'the arenas saw nothing'"
    names = {"arena": arena, "stats": stats, "step": step, "state": state, "levels": levels}
    before = stats().live_bytes
    with warnings.catch_warnings(record=True, action="always", category=LeakWarning) as caught:
        exec(
            compile(loop, f"<loop {id(state)} {step}>", "exec"),
            {**names, "passes": passes, "options": options},
        )
    return [it.message for it in caught if it.category is LeakWarning], max(levels) - before


WEIGHT = torch.ones(MIB // 4, requires_grad=True)


def appends(state):
    state.items.append(torch.ones(MIB // 4))


def stores_a_loss(state):
    state.items.append({"loss": (WEIGHT * mebibytes(1)).sum()})


def sums_losses(state):
    state.total += WEIGHT.exp().mean()


def stores_a_view(state):
    state.items.append(mebibytes(1)[:8])


def stores_an_array(state):
    state.items.append(mebibytes(1)[:8].numpy())


def stores_errors(state):
    def fail():
        activation = torch.ones(MIB // 4)
        raise KeyError

    try:
        fail()
    except KeyError as error:
        state.items.append(error)


def chains_a_buffer(state):
    if not state.items:
        state.items.append(nn.Sequential(nn.Identity()))
        state.items[0][0].register_buffer("level", torch.zeros(()))
    layer = state.items[0][0]
    layer.level = layer.level.lerp((WEIGHT * mebibytes(1)).mean(), 0.5)


def forgets_hooks(state):
    class Recorder:
        def record(self, *arguments):
            self.last = torch.ones(MIB // 4)

    state.items = state.items or [nn.Identity()]
    state.items[0].register_forward_hook(Recorder().record)
    state.items[0](None)


def makes_a_native_cycle(state):
    leaf = torch.ones(MIB // 4).requires_grad_()
    with warnings.catch_warnings(action="ignore"):
        leaf.cos().sum().backward(create_graph=True)


def wraps_foreign_memory(state):
    state.items.append(torch.frombuffer(bytearray(MIB), dtype=torch.uint8))


@pytest.mark.parametrize(
    ("step", "line", "holder", "advice"),
    [
        (appends, "append(", "state.items[", "keep()"),
        (stores_a_loss, "append(", "]['loss']", "free_graphs=True"),
        (sums_losses, "+=", "state.total", "through an autograd graph"),
        (stores_a_view, "append(", "state.items[", "small view pins its whole base"),
        (stores_an_array, "append(", "state.items[", "through NumPy arrays"),
        (stores_errors, "activation", ".tb_frame.f_locals['activation']", "clear_frames"),
        (chains_a_buffer, "lerp", "state.items[0][0].level", "detach()"),
        (forgets_hooks, "self.last", ".__self__.last", ".remove()"),
        (makes_a_native_cycle, "leaf =", "native code", "create_graph=True"),
        (wraps_foreign_memory, "append(", "state.items[", "keep()"),
    ],
)
def test_a_leak_is_named_once_by_line_holder_and_remedy(step, line, holder, advice):
    [warning], _ = watch(step, passes=80)
    text, [group] = str(warning), warning.report.groups
    assert place(step, line) in text and holder in text and advice in text
    assert 0.9 * MIB < group.bytes_per_pass < 2.2 * MIB and 24 * MIB < group.total_bytes < 48 * MIB


def makes_a_python_cycle(state):
    cycle = [mebibytes(4)]
    cycle.append(cycle)


class KeepsItsResult(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.result = x.tanh()
        return context.result

    @staticmethod
    def backward(context, gradient):
        return gradient * (1 - context.result**2)


def cycles_through_a_context(state):
    KeepsItsResult.apply(WEIGHT).sum().backward()


@pytest.mark.parametrize("step", [makes_a_python_cycle, cycles_through_a_context])
def test_garbage_cycles_are_collected_in_time_and_in_silence(step):
    caught, most = watch(step, passes=150)
    assert not caught and most < 48 * MIB


@isolated
def test_a_disabled_collector_is_left_alone():
    gc.disable()
    [warning], most = watch(makes_a_python_cycle, passes=20)
    assert most == 80 * MIB and not gc.isenabled()


@pytest.mark.parametrize(
    "step", [stores_a_loss, chains_a_buffer, makes_a_native_cycle, cycles_through_a_context]
)
def test_free_graphs_makes_it_flat(step):
    caught, most = watch(step, free_graphs=True)
    assert not caught and most < 2 * MIB


def keeps(state):
    state.items.append(keep(mebibytes(1)[:8]))


def replaces_a_growing_cache(state):
    state.items.append(torch.ones(1))
    state.cache = torch.cat([getattr(state, "cache", torch.ones(0)), mebibytes(1)])


def fills_a_ring(state):
    state.items = state.items or collections.deque(maxlen=50)
    state.items.append(mebibytes(1))


def makes_its_state_late(state):
    state.items.append(torch.ones(1))
    if len(state.items) == 10:
        state.moments = [mebibytes(1) for _ in range(64)]


@pytest.mark.parametrize(
    "step", [keeps, replaces_a_growing_cache, fills_a_ring, makes_its_state_late]
)
def test_what_is_kept_replaced_or_bounded_is_no_leak(step):
    caught, most = watch(step, passes=80)
    assert not caught and most > THRESHOLD


def test_a_thousand_steps_of_training_give_no_warning():
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 4))
    optimizer = torch.optim.Adam(model.parameters())

    def step(state):
        loss = model(torch.randn(256, 64)).square().mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
        state.items.append(loss.detach())

    assert watch(step, passes=1000)[0] == []


@pytest.mark.parametrize("job", ["generate", "embed"])
def test_a_thousand_steps_of_inference_give_no_warning(job):
    model = tiny_llama()

    @torch.no_grad()
    def step(state):
        if job == "embed":
            result = model.model(torch.randint(64, (8, 48)))[0]
        else:
            options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
            result = torch.stack(model.generate(torch.randint(64, (96, 2)), **options).logits)
        state.items.append(keep(result))

    caught, most = watch(step, passes=1000)
    assert not caught and most > THRESHOLD
