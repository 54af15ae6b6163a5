"""A GPU's saved tensors move to pinned host memory, on a side stream, in the right order."""

import pytest
import torch
from spilling import chain, moved, open_files, train

from gpu import IS_DOUBLE, double, needs_double, needs_two_gpus, needs_values, on_gpu
from support import MIB, same_bits
from torcharena import arena, keep

LAYERS, LIMIT = 16, 16 * MIB
# Not a power of two, so each goes in several pieces.
FLOATS = 5 * MIB // 8 + 3


@pytest.fixture(autouse=True)
def work_is_done_as_late_as_cuda_allows():
    if IS_DOUBLE:
        double.cuda_double_set_lazy(True)
    yield
    if IS_DOUBLE:
        double.cuda_double_set_lazy(False)


class Layer(torch.autograd.Function):
    """Saves a copy of `value`, and in backward copies that to `found`. The double can do copies."""

    @staticmethod
    def forward(ctx, link, value, found):
        ctx.save_for_backward(value.clone())
        ctx.found = found
        return link.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.found.copy_(*ctx.saved_tensors)
        return gradient, None, None


class Step:
    def __init__(self, *devices):
        self.values = [torch.randn(FLOATS).to(it) for it in devices for _ in range(LAYERS)]
        self.found = [torch.empty(FLOATS, device=it.device) for it in self.values]
        torch.cuda.synchronize()

    def forward(self, streams=(None,)):
        link = torch.empty((), device="cuda", requires_grad=True)
        for layer, (value, found) in enumerate(zip(self.values, self.found, strict=True)):
            with torch.cuda.stream(streams[layer % len(streams)]):
                link = Layer.apply(link.to(value.device), value, found)
        return link

    def check(self):
        torch.cuda.synchronize()
        assert same_bits([it.cpu() for it in self.found], [it.cpu() for it in self.values])
        for found in self.found:
            found.copy_(torch.zeros(FLOATS))


@needs_double
def test_the_double_shows_a_missing_wait():
    source, side = torch.ones(1024).cuda(), torch.cuda.Stream()
    for waits in False, True:
        middle = torch.zeros(1024).cuda()
        middle.copy_(source)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert middle.cpu().eq(int(waits)).all()
        torch.cuda.synchronize()


@pytest.mark.parametrize("other_streams", [0, 1, 3])
def test_a_step_keeps_its_limit_and_gets_every_value_back(other_streams, tmp_path):
    step, streams = Step("cuda"), [torch.cuda.Stream() for _ in range(other_streams)] or [None]
    with pytest.raises(torch.OutOfMemoryError), arena(limit={"cuda": LIMIT}):
        step.forward(streams)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with arena(limit={"cuda": LIMIT}, spill=tmp_path) as block:
            link = step.forward(streams)
            assert not open_files(tmp_path) and block.stats.live_bytes == 0
            link.backward()
        step.check()
        # Torch holds a freed block until the other stream that used it has caught up.
        most = LIMIT + max(other_streams - 1, 0) * 4 * FLOATS
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= most
        assert block.stats_on("cuda").peak_bytes <= LIMIT
        assert moved(block, "cuda:0") == (LAYERS - 6) * 4 * FLOATS


def test_a_retained_graph_moves_out_again_and_comes_back_after_the_block():
    step = Step("cuda")
    with arena(limit={"cuda": LIMIT}, spill=True):
        link = keep(step.forward())
        for _ in range(2):
            link.backward(retain_graph=True)
            step.check()
    link.backward()
    step.check()


def test_a_step_that_is_dropped_halfway_spoils_no_later_tensor():
    step = Step("cuda")
    for _ in range(2):
        with arena(limit={"cuda": LIMIT}, spill=True):
            link = step.forward()
            node = link.grad_fn
            for _ in range(8):
                assert node.saved_tensors  # starts to read ahead
                node = node.next_functions[0][0]
            del link, node
            later = keep([it.clone() for it in step.values[:6]])
        assert same_bits([it.cpu() for it in later], [it.cpu() for it in step.values[:6]])


@needs_two_gpus
def test_each_device_fits_its_own_limit():
    step = Step("cuda:0", "cpu", "cuda:1")
    with arena(limit={"cuda": LIMIT, "cpu": 2 * LIMIT}, spill=True) as block:
        step.forward().backward()
    torch.cuda.synchronize(1)
    step.check()
    assert moved(block, "cuda:0") == moved(block, "cuda:1") > moved(block, "cpu") > 0


@needs_double
def test_a_step_that_fits_uses_no_other_stream():
    step, waits = Step("cuda"), []
    for spill in False, True:
        before = double.cuda_double_stream_waits()
        with arena(limit={"cuda": 4 * LIMIT}, spill=spill) as block:
            step.forward().backward()
        waits.append(double.cuda_double_stream_waits() - before)
    assert waits[0] == waits[1] and moved(block, "cuda:0") == 0


def test_what_a_cuda_graph_has_captured_stays():
    step, graph = Step("cuda"), torch.cuda.CUDAGraph()
    with arena(limit={"cuda": 3 * LIMIT}, spill=True) as block:
        with torch.cuda.graph(graph):
            link = step.forward()
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(16)
        assert link.grad_fn and moved(block, "cuda:0") == 0


@pytest.mark.parametrize("compares", [False, pytest.param(True, marks=needs_values)])
def test_a_model_trains_within_half_of_its_peak(compares):
    model, x = (it.cuda() for it in chain())
    x = x.repeat(16, 1)  # so that cuBLAS's workspace is a small part of the peak
    expected = train(model, x)
    with arena() as plain:
        train(model, x)
    limit = plain.stats_on("cuda").peak_bytes // 2
    with arena(limit={"cuda": limit}, spill=True) as block:
        found = keep(train(model, x))
    assert moved(block, "cuda:0") and block.stats_on("cuda").peak_bytes <= limit
    assert not compares or same_bits(found, expected)
