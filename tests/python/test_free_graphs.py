"""`free_graphs=True` keeps values, frees activations, and never gives a partial gradient."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from support import isolated, place
from torcharena import ReleasedError, arena, is_released, keep


def test_stored_losses_keep_their_values_and_cost_no_activations():
    model, losses, expected = nn.Sequential(nn.Linear(8, 4096), nn.Tanh()), [], []
    with arena(release="none") as run:
        for _ in range(5):
            with arena(free_graphs=True):
                hidden = model(torch.randn(16, 8))
                loss = hidden.mean()
                losses.append(loss), expected.append(loss.item())
            assert is_released(hidden)
    assert [loss.item() for loss in losses] == expected and run.stats.live_bytes == 5 * 4


@pytest.mark.parametrize(
    "backward",
    [
        lambda total, leaf, older: total.backward(),
        lambda total, leaf, older: total.backward(inputs=[leaf]),
        lambda total, leaf, older: total.backward(inputs=[older]),
        lambda total, leaf, older: torch.autograd.grad(total, leaf),
        lambda total, leaf, older: torch.autograd.grad(total, older, allow_unused=True),
    ],
)
def test_every_backward_pass_across_the_freed_part_raises(backward):
    leaf, stored = torch.ones(2, requires_grad=True), []
    older = leaf * 2
    with arena(free_graphs=True):
        stored.append(older.exp().sin()[:1])
    line = place(test_every_backward_pass_across_the_freed_part_raises, "with arena")
    with pytest.raises(ReleasedError, match=line):
        backward(stored[0].sum() + older.sum(), leaf, older)


def test_a_backward_pass_that_stays_clear_of_it_works():
    weight, later, stored = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True), []
    older = weight * 2
    with arena(free_graphs=True):
        stored.append(older * 3)
    assert torch.autograd.grad((stored[0] * later).sum(), later)[0].tolist() == [6, 6]
    assert torch.autograd.grad(older.sum(), weight)[0].tolist() == [2, 2]


def test_what_is_handed_on_or_kept_keeps_its_graph():
    weight = torch.ones(2, requires_grad=True)

    @arena(free_graphs=True)
    def returned():
        return weight.exp().log()[:1]

    with arena(free_graphs=True) as block:
        escaped, kept = block.escape((weight * 2).sum()), keep((weight * 4).sum())
    (returned().sum() + escaped + kept).backward()
    assert weight.grad.tolist() == [7, 6]


@isolated
def test_a_very_deep_graph_and_a_very_long_run():
    weight, total = torch.ones(1, requires_grad=True), torch.zeros(1)
    for depth in [100_000] + [1] * 1000:
        with arena(free_graphs=True):
            for _ in range(depth):
                total = total + weight
    assert total == 101_000
    assert [node.name() for node, _ in total.grad_fn.next_functions] == [
        "torch::autograd::AccumulateGrad"
    ]


OPERATIONS = [
    lambda a, b: a * b,
    lambda a, b: (a + b).sin(),
    lambda a, b: a.tanh()[:],
    lambda a, b: torch.stack([a, b]).unbind()[1],
    lambda a, b: (a * 1).mul_(b),
    lambda a, b: torch.full((2,), 0.5, requires_grad=True),
]
operation = st.tuples(
    st.sampled_from(OPERATIONS),
    st.integers(0, 20),
    st.integers(0, 20),
    st.sampled_from(["drop", "store", "store", "keep", "escape"]),
)


def build(blocks, free_graphs):
    alive = [
        torch.tensor([0.3, 0.7], requires_grad=True),
        torch.tensor([1.1, 0.2], requires_grad=True),
    ]
    alive.append(alive[0].cos())
    for operations in blocks:
        with arena(free_graphs=free_graphs) as block:
            pool = list(alive)
            for function, left, right, fate in operations:
                pool.append(function(pool[-1 - left % len(pool)], pool[right % len(pool)]))
                if fate != "drop":
                    alive.append(
                        {"keep": keep, "escape": block.escape, "store": lambda it: it}[fate](
                            pool[-1]
                        )
                    )
    return alive


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(operation, min_size=1, max_size=5), min_size=1, max_size=3))
def test_a_gradient_is_whole_or_raises(blocks):
    def gradient(tensors, output, wanted):
        total = tensors[output].sum() + tensors[wanted].sum()
        return torch.autograd.grad(total, tensors[wanted], retain_graph=True)[0]

    freed, whole = build(blocks, True), build(blocks, False)
    for output in range(len(whole)):
        assert torch.equal(freed[output], whole[output])
        for wanted in range(len(whole)):
            try:
                found = gradient(freed, output, wanted)
            except ReleasedError:
                continue
            assert torch.equal(found, gradient(whole, output, wanted))


@pytest.mark.parametrize("is_held_elsewhere", [False, True])
def test_a_survivor_keeps_its_hooks(is_held_elsewhere):
    def gradients(free_graphs):
        weight, stored = torch.ones(2, requires_grad=True), []
        with arena(free_graphs=free_graphs):
            stored += (weight * 2).unbind()
            stored[0].register_hook(lambda gradient: gradient * 10)
            stored[1].register_hook(lambda gradient: gradient * 100)
            stored[1].retain_grad()
            holder = keep(sum(stored)) if is_held_elsewhere else None
        stored[0].register_hook(lambda gradient: gradient + 1)
        return torch.autograd.grad(stored[0] * 3 + stored[1] * 5, stored), stored[1].grad

    assert gradients(True) == gradients(False)


def test_a_kept_graph_keeps_the_hooks_of_a_local_that_it_runs_through():
    weight = torch.ones(1, requires_grad=True)
    with arena(free_graphs=True):
        hidden = weight * 2
        hidden.register_hook(lambda gradient: gradient * 10)
        loss = keep(hidden + 1)
    loss.backward()
    assert weight.grad == 20


def size_of_graph(tensors):
    """Its nodes and edges together."""
    work, seen, edges = [tensor.grad_fn for tensor in tensors], set(), 0
    while work:
        if (node := work.pop()) is not None and node not in seen:
            seen.add(node)
            work += [behind for behind, _ in node.next_functions]
            edges += len(node.next_functions)
    return len(seen) + edges


def test_many_survivors_of_one_chain_share_their_edges_and_each_reaches_just_its_own_inputs():
    weights, outputs = [torch.ones(1, requires_grad=True) for _ in range(300)], []
    with arena(free_graphs=True):
        state = torch.ones(1)
        for weight in weights:
            state = state * weight
            outputs.append(state + 1)
    assert size_of_graph(outputs) < 20 * len(weights)
    for step in (0, 7, 150, 298):
        assert torch.autograd.grad(outputs[step], weights[step + 1], allow_unused=True) == (None,)
        for wanted in (0, step // 2, step):
            with pytest.raises(ReleasedError):
                torch.autograd.grad(outputs[step], weights[wanted], allow_unused=True)


def test_many_running_statistics_do_not_grow_from_pass_to_pass():
    layers, means, sizes = [nn.Linear(2, 2) for _ in range(40)], [0] * 40, []
    for _ in range(30):
        with arena(free_graphs=True):
            hidden = torch.ones(2)
            for number, layer in enumerate(layers):
                hidden = layer(hidden)
                means[number] = 0.9 * means[number] + hidden.mean()
        sizes.append(size_of_graph(means))
    assert sizes[-1] == sizes[10]
