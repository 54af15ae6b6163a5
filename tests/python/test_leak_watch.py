"""The leak watch is quiet about correct loops, and sees leaks that leave no survivors.

`test_remedies.py` has the loops that it names. `tests/cuda/test_leaks.py` repeats both on a GPU.
"""

import collections
import functools
import itertools
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loops import THRESHOLD, State, watch
from torch import nn

import leaks
from support import MIB, isolated, tiny_llama
from torcharena import LeakWarning, arena, keep, snapshot, stats, why_alive


@pytest.fixture
def device():
    return "cpu"


def test_memory_that_torch_only_wraps_counts_too():
    def step(state):
        state.items.append(torch.frombuffer(bytearray(4 * MIB), dtype=torch.uint8))

    [report], _ = watch(step)
    assert report.groups[0].bytes_per_pass == 4 * MIB


def test_the_list_of_a_running_comprehension_is_found_on_its_stack(device):
    @arena()
    def predict():
        return State(device).block()

    with pytest.warns(LeakWarning, match=r"held by   <list in use at test_leak_watch.py:\d+>\["):
        [predict() for _ in range(16)]


@isolated
def test_batches_born_in_the_for_header_hide_no_leak(device):
    batches = itertools.cycle(torch.ones(MIB, device=device) for _ in itertools.count())
    [report], _ = watch(lambda state: state.batch.sum(), 40, State(device), batches)
    [group] = report.groups
    assert "batches.<itertools.cycle>[" in group.holder and group.bytes_per_pass == 4 * MIB
    assert group.device.startswith(device)


@isolated
def test_graphs_that_hold_only_their_nodes_are_a_leak(device):
    [report], _ = watch(leaks.logs_after_backward, 120, State(device))
    [group] = report.groups
    assert group.holder.startswith("state.items[") and ".detach()" in group.remedy
    assert f"{group.graph_nodes:,} autograd nodes" in str(report)
    assert group.graph_nodes == 2000 * group.count + 1


@isolated
def test_growth_outside_tensors_is_reported_as_such(device):
    state = State(device)
    with pytest.raises(LeakWarning) as caught:
        for _ in range(40):
            with arena():
                leaks.copies_out_of_torch(state)
    # The watch first measures the process after the second pass.
    report, leaked = caught.value.report, sum(map(len, state.items[2:]))
    grown = json.loads(report.to_json())["summary"]["resident_growth_bytes"]
    assert not report.groups and leaked >= 2 * THRESHOLD and grown == pytest.approx(leaked, rel=0.1)
    assert "outside tensors" in str(report)


def concatenates_rows(state):
    rows = torch.ones(1024, 1024)
    state.rows = torch.cat([state.rows, rows]) if state.number else rows


def stores_sparse_tensors(state):
    state.items.append(torch.ones(MIB // 4).to_sparse())


def stores_storages(state):
    state.items.append(torch.ones(MIB).untyped_storage())


@pytest.mark.parametrize(
    ("step", "holder"),
    [
        (concatenates_rows, "state.rows"),
        (stores_sparse_tensors, "state.items["),
        (stores_storages, "<a storage"),
    ],
)
@isolated
def test_growth_that_adds_no_dense_tensor_is_a_leak(step, holder):
    [report], _ = watch(step, 50)
    [group] = report.groups
    assert group.holder.startswith(holder) and 2 * MIB < group.bytes_per_pass < 5 * MIB


@isolated
def test_sparse_tensors_that_are_kept_are_no_leak():
    def step(state):
        state.items.append(keep(torch.ones(MIB // 4).to_sparse()))

    assert watch(step, 50).reports == []


def test_a_ring_of_lists_has_a_bound():
    def step(state):
        state.items = state.items or collections.deque(maxlen=8)
        if state.number % 6 == 0:
            state.items.append([])
        state.items[-1].append(state.block(2))

    reports, levels = watch(step, 48)
    assert not reports and max(levels) > THRESHOLD


class KeepsItsResult(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.result = x.new_empty(MIB)
        return context.result

    @staticmethod
    def backward(context, gradient):
        return gradient.sum()


def cycles_through_a_context(state):
    KeepsItsResult.apply(torch.ones((), device=state.device).requires_grad_()).sum().backward()


@pytest.mark.parametrize("step", [leaks.makes_garbage, cycles_through_a_context])
def test_garbage_cycles_are_collected_in_time_and_in_silence(step, device):
    reports, levels = watch(step, 40, State(device))
    assert not reports and max(levels) < 48 * MIB


def test_free_graphs_breaks_a_cycle_through_a_context(device):
    reports, levels = watch(cycles_through_a_context, state=State(device), free_graphs=True)
    assert not reports and max(levels) < MIB


def keeps(state):
    state.items.append(keep(state.block()[:8]))


def lengthens_a_kv_cache(state):
    step = state.block(1).view(1, 8, -1, 64)
    old = state.cache if state.number else [step[:, :, :0]] * 2
    state.cache = [torch.cat([it, step], dim=2) for it in old]


def lengthens_a_kv_cache_and_keeps_each_token(state):
    state.items.append(torch.ones(1))
    lengthens_a_kv_cache(state)


def fills_the_slots_of_a_kv_cache(state):
    state.items = state.items or [None] * 24
    state.items[state.number] = state.block(2), state.block(2)


def fills_a_ring(state):
    state.items = state.items or collections.deque(maxlen=20)
    state.items.append(state.block())


def fills_an_lru_cache(state):
    state.items = state.items or [functools.lru_cache(maxsize=20)(lambda key: state.block())]
    state.items[0](state.number)


def makes_its_state_late(state):
    state.items.append(torch.ones(1))
    if state.number == 10:
        state.moments = [state.block(1) for _ in range(64)]


def builds_a_model(state):
    layer = nn.utils.skip_init(nn.Linear, 2048, 1024, device=state.device)
    state.items.append(layer.half())


CORRECT_STEPS = [
    keeps,
    lengthens_a_kv_cache_and_keeps_each_token,
    fills_the_slots_of_a_kv_cache,
    fills_a_ring,
    fills_an_lru_cache,
    makes_its_state_late,
    builds_a_model,
]


@pytest.mark.parametrize("step", CORRECT_STEPS)
def test_what_is_kept_replaced_bounded_or_being_built_is_no_leak(step, device):
    reports, levels = watch(step, 24, State(device))
    assert not reports and max(levels) > THRESHOLD


class Layer(nn.Linear):
    def forward(self, x):
        with arena():
            return super().forward(x).relu()


def function_layer(layer, x):
    with arena():
        return layer(x).relu()


@pytest.mark.parametrize("has_module_around", [True, False])
def test_the_layers_of_one_forward_pass_are_no_leak(has_module_around, device):
    kind = Layer if has_module_around else nn.Linear
    model = nn.Sequential(*[kind(4, 4, device=device) for _ in range(16)])
    before = stats(device).live_bytes
    for _ in range(3):
        x = torch.ones(MIB // 4, 4, device=device)
        for part in [model] if has_module_around else model:
            x = part(x) if has_module_around else function_layer(part, x)
        assert stats(device).live_bytes - before > THRESHOLD
        x.sum().backward()


def test_a_function_is_no_module_for_being_called_forward():
    def forward(state):
        for _ in range(20):
            with arena():
                state.items.append(state.block())

    with pytest.warns(LeakWarning, match="state.items"):
        forward(State())


@isolated
def test_a_kv_cache_that_fills_layer_by_layer_is_no_leak(device):
    cache = [torch.empty(0, 1024, device=device)] * 12
    for tokens, layer in itertools.product([1024, 1, 1, 1], range(12)):
        rows = torch.ones(tokens, 1024, device=device)
        with arena():
            cache[layer] = torch.cat([cache[layer], rows])
    assert stats(device).live_bytes > THRESHOLD


@isolated
def test_graphs_that_were_kept_for_a_later_backward_are_no_leak(device):
    reports, levels = watch(lambda state: state.items.append(keep(state.loss())), 60, State(device))
    assert not reports and max(levels) > THRESHOLD


def test_a_leak_in_a_layer_is_still_one(device):
    class Logging(nn.Module):
        def forward(self, state):
            with arena():
                state.items.append(state.block())

    model, state = Logging(), State(device)
    with pytest.warns(LeakWarning, match="state.items"):
        for _ in range(20):
            model(state)


@isolated
def test_censuses_beside_a_thread_that_trains_change_none_of_its_values():
    def train(is_done):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(16, 16) for _ in range(20)])
        batch, gradients = torch.ones(4, 16), set()
        while not is_done.is_set():
            model.zero_grad()
            model(batch).sum().backward()
            gradients.add(tuple(it.grad.sum().item() for it in model.parameters()))
        assert len(gradients) == 1

    is_done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(train, is_done)
        try:
            for _ in range(2):
                reports, found = watch(leaks.stores_a_loss, 12).reports, snapshot()
                assert len(reports) == 1 and why_alive(torch.ones(1)) == []
        finally:
            is_done.set()
        trainer.result()
    assert any(group.kind == "state" for group in found.groups)


@isolated
def test_a_census_does_not_break_a_tuple_that_another_thread_is_building():
    def numbers():
        while not is_done.is_set():
            yield 0

    def build():
        while not is_done.is_set():
            tuple(itertools.islice(numbers(), 100_000))

    sys.setswitchinterval(1e-5)
    is_done, weight = threading.Event(), torch.ones(1, requires_grad=True)
    # The census makes an object for each saved tensor, and freeing that lets other threads run.
    losses = [weight.exp().exp().sum() for _ in range(2000)]
    with ThreadPoolExecutor(1) as pool:
        builder = pool.submit(build)
        try:
            assert snapshot().groups
        finally:
            is_done.set()
        builder.result()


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

    reports, levels = watch(step, passes=1000)
    assert not reports and max(levels) > THRESHOLD
