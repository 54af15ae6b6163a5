"""A GPU's saved tensors move to the host, on a side stream, in the right order."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from spilling import chain, moved, open_files, train
from steps import FLOATS, LAYERS, LIMIT, Step, pinned

from gpu import double, needs_double, needs_two_gpus, needs_values, on_gpu
from support import isolated, same_bits
from torcharena import arena, keep, trim

pytestmark = pytest.mark.usefixtures("late_work")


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
            assert not open_files(tmp_path) and block.stats.live_bytes >= moved(block, "cuda:0")
            link.backward()
        step.check()
        # Torch holds a freed block until the other stream that used it has caught up.
        most = LIMIT + max(other_streams - 1, 0) * 4 * FLOATS
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= most
        assert block.stats_on("cuda").peak_bytes <= LIMIT
        assert moved(block, "cuda:0") == (LAYERS - 6) * 4 * FLOATS


class Scattered(torch.autograd.Function):
    """Writes and reads its saved tensor on streams that `choose` picks, as torch allows."""

    @staticmethod
    def forward(ctx, link, value, found, streams, choose):
        ctx.home, writer, reader, ctx.late_reader = (choose(streams) for _ in range(4))
        ctx.found, ctx.is_recorded = found, choose([False, True])
        with torch.cuda.stream(ctx.home):
            saved = torch.empty_like(value)
        writer.wait_stream(ctx.home)
        with torch.cuda.stream(writer):
            saved.copy_(value)
        reader.wait_event(writer.record_event())
        with torch.cuda.stream(reader):
            found[0].copy_(saved)
        ctx.done = reader.record_event()
        if ctx.is_recorded:
            for stream in writer, reader, ctx.late_reader:
                saved.record_stream(stream)
        ctx.save_for_backward(saved)
        return link.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.late_reader.wait_event(ctx.done)
        (saved,) = ctx.saved_tensors
        with torch.cuda.stream(ctx.late_reader):
            ctx.found[1].copy_(saved)
        if not ctx.is_recorded:
            ctx.home.wait_stream(ctx.late_reader)
        return gradient, None, None, None, None


@pytest.mark.parametrize("seed", range(16))
def test_no_mix_of_streams_events_and_record_stream_gives_a_wrong_value(seed):
    choose, floats = random.Random(seed).choice, 1 << 14
    streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(1 + seed % 3))]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(3):  # the later passes write ahead
        values = torch.randn(LAYERS, floats, generator=generator)
        on_device, found = values.cuda(), torch.zeros(LAYERS, 2, floats).cuda()
        torch.cuda.synchronize()
        # With the CPU's, some go on to the file.
        limit = {"cuda": (3 + seed % 5) * 4 * floats, "cpu": 32 * floats if seed % 2 else None}
        with arena(limit=limit, spill=True) as block:
            link = torch.empty((), device="cuda", requires_grad=True)
            for layer in range(LAYERS):
                link = Scattered.apply(link, on_device[layer], found[layer], streams, choose)
            link.backward()
        torch.cuda.synchronize()
        assert moved(block, "cuda:0") and found.cpu().eq(values[:, None]).all()


@needs_double
def test_one_wait_for_the_device_serves_a_batch():
    step = Step("cuda")
    with arena(limit={"cuda": 3 * LIMIT}, spill=True) as block:
        link, before = step.forward(), double.cuda_double_device_waits()
        on_gpu(40)
        assert double.cuda_double_device_waits() == before + 1
        assert link.grad_fn and moved(block, "cuda:0") > 8 * 4 * FLOATS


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
    assert moved(block, "cuda:0") == moved(block, "cuda:1") == (LAYERS - 6) * 4 * FLOATS
    assert moved(block, "cpu") > 0 and block.stats.peak_bytes <= 2 * LIMIT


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


@pytest.mark.parametrize("thread", ["this", "another"])
def test_nothing_moves_or_is_waited_for_during_a_capture(thread):
    def begin():
        with torch.cuda.stream(stream):
            graph.capture_begin()

    def end():
        with torch.cuda.stream(stream):
            graph.capture_end()

    step, graph, stream = Step("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with ThreadPoolExecutor(1) as pool, arena(limit={"cuda": LIMIT}, spill=True) as block:
        run = {"this": lambda work: work(), "another": lambda work: pool.submit(work).result()}
        dropped, link = step.forward(), step.forward()
        before = moved(block, "cuda:0")
        run[thread](begin)
        del dropped
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(8)
        assert moved(block, "cuda:0") == before
        run[thread](end)
        link.backward()
    step.check()


@needs_double
@isolated
def test_pinning_would_not_spoil_a_capture_that_another_thread_began_just_then():
    step, before = Step("cuda"), double.cuda_double_strict_pins()
    with arena(limit={"cuda": LIMIT}, spill=True):
        step.forward().backward()
    assert pinned("peak") > LIMIT and double.cuda_double_strict_pins() == before
    mode = ctypes.c_int()
    double.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    assert mode.value == 0, "the thread's own mode is back"


def test_a_tensor_that_is_out_cannot_come_back_during_a_capture():
    step = Step("cuda")
    with arena(limit={"cuda": LIMIT}, spill=True):
        link = step.forward()
        on_gpu(15)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            with pytest.raises(RuntimeError, match="graph is being captured"):
                assert link.grad_fn.saved_tensors
        link.backward()
    step.check()


@needs_double
@isolated
def test_a_failed_copy_is_not_out_of_memory_and_loses_no_tensor():
    step = Step("cuda")
    with arena(limit={"cuda": 3 * LIMIT}, spill=True):
        link = step.forward()
        for needs_a_copy in lambda: on_gpu(47), lambda: link.grad_fn.saved_tensors:
            double.cuda_double_set_copies_fail(True)
            with pytest.raises(RuntimeError, match="GPU and host memory failed") as raised:
                needs_a_copy()
            assert raised.type is RuntimeError and "out of memory" not in str(raised.value)
            double.cuda_double_set_copies_fail(False)
            needs_a_copy()
        link.backward()
    step.check()


def test_trim_gives_idle_pinned_memory_back():
    step = Step("cuda")
    trim()
    before = pinned()
    with arena(limit={"cuda": LIMIT}, spill=True):
        step.forward().backward()
    step.check()
    assert pinned() > before
    trim()
    assert pinned() <= before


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
