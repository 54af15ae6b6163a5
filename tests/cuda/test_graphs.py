"""A captured graph knows its memory by address, so release must leave that memory alone."""

import gc

import pytest
import torch
from torch import nn

from gpu import needs_values, settle
from support import isolated
from torcharena import ArenaWarning, arena, is_released, own, release


def vector(**options):
    return torch.ones(1 << 18, device="cuda", **options)


def is_given_out(address):
    held = [vector() for _ in range(8)]
    return address in [it.data_ptr() for it in held]


@pytest.fixture
def graph():
    settle()
    graph = torch.cuda.CUDAGraph()
    yield graph
    graph.reset()


@pytest.mark.parametrize("options", [{}, {"release": "all"}, {"free_graphs": True}])
def test_what_a_graph_may_use_escapes(graph, options):
    with arena(**options):
        static, pinned, unseen, on_host = (
            vector(),
            torch.ones(4).pin_memory(),
            vector(),
            torch.ones(4),
        )
        address = static.data_ptr()
        with torch.cuda.graph(graph):
            static[:4].copy_(pinned, non_blocking=True)
            result = static * 2
        later = vector()
    assert not any(map(is_released, [static, pinned, unseen, result]))
    assert not is_given_out(address)
    assert is_released(later) and is_released(on_host)


def test_that_holds_for_an_inner_capture_and_for_a_later_alias(graph):
    with arena():
        static = vector()
        with arena(), torch.cuda.graph(graph):
            static.add_(1)
        alias = static.detach()
        del static
    assert not is_released(alias)


def test_that_holds_for_what_only_a_locals_autograd_graph_has_saved(graph):
    def capture():
        mask = vector()
        with torch.cuda.graph(graph):
            mask.add_(1)
        return vector(requires_grad=True) * mask, mask.data_ptr()

    with arena():
        loss, address = capture()
    assert not is_given_out(address)


def test_release_works_again_once_the_graph_is_gone():
    with arena():
        static, graph = vector(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            static.add_(1)
        del graph
    assert is_released(static)


def test_a_forced_release_waits_for_the_graph_and_says_so(graph):
    operand, by_address, unrelated = vector(), vector(), vector()
    with torch.cuda.graph(graph):
        torch.add(operand, 1)
        # As Triton's launchers do.
        by_address.data_ptr()
    addresses = operand.data_ptr(), by_address.data_ptr()
    before = torch.cuda.memory_allocated()
    release(unrelated)
    assert torch.cuda.memory_allocated() == before - (1 << 20)
    with pytest.warns(ArenaWarning, match="CUDA graph"):
        release([operand, by_address])
    assert is_released(operand) and not any(map(is_given_out, addresses))
    graph.reset()
    assert torch.cuda.memory_allocated() <= before - (3 << 20)


def test_a_closed_models_weights_and_gradients_stay_for_the_graph(graph):
    model, x = nn.PReLU(1 << 18, device="cuda"), vector()[None]
    stream = torch.cuda.Stream()
    with stream:
        model(x).sum().backward()
    addresses = model.weight.data_ptr(), model.weight.grad.data_ptr()
    with torch.cuda.graph(graph, stream=stream):
        model(x).sum().backward()
    with pytest.warns(ArenaWarning, match="CUDA graph"):
        own(model).close()
    assert not any(map(is_given_out, addresses))


def test_a_refusal_during_capture_leaves_the_stream_usable(graph):
    x = vector()
    with pytest.raises(torch.OutOfMemoryError), arena(limit={"cuda": "512KiB"}):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x.add_(1) * 2
    assert not torch.cuda.is_current_stream_capturing()
    with arena() as block, torch.cuda.graph(graph):
        result = x * 2
    assert block.stats_on("cuda").live_bytes >= result.nbytes


@isolated
def test_graphed_callables_work_after_their_block():
    sample = torch.ones(4, 8, device="cuda", requires_grad=True)
    with arena(release="all", free_graphs=True):
        model = torch.cuda.make_graphed_callables(nn.Linear(8, 8).cuda(), (sample,))
    for _ in range(2):
        with arena(release="all"):
            model(torch.ones(4, 8, device="cuda", requires_grad=True)).sum().backward()
    assert model.weight.grad.shape == (8, 8)


@isolated
def test_cudagraph_trees_record_replay_and_restore():
    from torch._inductor.cudagraph_trees import get_container

    def branching(x, flag):
        y = x * 2
        torch._dynamo.graph_break()
        return y + 1 if flag else (y * 3).relu()

    compiled, x = torch.compile(branching, backend="cudagraphs"), vector()
    with arena(limit={"cuda": "64MiB"}) as block, torch.no_grad():
        for flag in [True] * 3 + [False] * 4 + [True]:
            with arena():
                torch.compiler.cudagraph_mark_step_begin()
                result = compiled(x, flag)
    assert get_container(0).tree_manager.debug_checkpointing_counter > 0
    del result
    torch._dynamo.reset()
    gc.collect()
    assert block.stats_on("cuda").live_bytes == 0


@needs_values
def test_replay_computes_from_a_static_input_that_was_a_local(graph):
    with arena():
        static = vector()
        with torch.cuda.graph(graph):
            result = static * 2
    others = [vector() * 7 for _ in range(8)]
    graph.replay()
    assert result.eq(2).all() and all(it.eq(7).all() for it in others)


@isolated
def test_a_graph_that_was_captured_before_the_first_use_keeps_its_memory():
    static, graph = vector(), torch.cuda.CUDAGraph()
    address = static.data_ptr()
    with torch.cuda.graph(graph):
        static.add_(1)
    with pytest.warns(ArenaWarning, match="A CUDA graph uses memory"):
        release(static)
    assert not is_given_out(address)
    with arena():
        later = vector()
    assert is_released(later)
    graph.reset()
    assert is_given_out(address)


@isolated
def test_the_first_arena_may_open_during_a_capture():
    static, graph = vector(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), arena():
        result = static * 2
    with arena():
        later = vector()
    assert not is_released(result) and is_released(later)
