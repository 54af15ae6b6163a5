"""What a GPU spills is CPU memory: it counts, keeps to the CPU's limits, and goes on to a file."""

import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from spilling import has_no_file, moved, open_files
from steps import LIMIT, Layer, Step, pinned

from gpu import needs_double
from support import MIB, isolated, resident
from torcharena import Budget, arena, set_memory_limit, trim

pytestmark = pytest.mark.usefixtures("late_work")


@pytest.mark.parametrize("on_cpu", [1024, 8 * MIB, 24 * MIB])
@pytest.mark.parametrize("is_shared", [False, True])
def test_pinned_memory_counts_and_the_rest_goes_to_a_file(on_cpu, is_shared, tmp_path):
    step = Step("cuda")
    trim()
    before, around = pinned(), Budget({"cpu": on_cpu if is_shared else None})
    for _ in range(2):
        limit = {"cuda": LIMIT, "cpu": None if is_shared else on_cpu}
        with around, arena(limit=limit, spill=tmp_path) as block:
            link = step.forward()
            assert open_files(tmp_path) and block.stats.live_bytes <= pinned() - before
            link.backward()
        step.check()
        assert pinned() - before <= on_cpu and block.stats.live_bytes == 0
        assert on_cpu // 2 - 4 * MIB < block.stats.peak_bytes <= on_cpu // 2
    assert has_no_file(tmp_path)


def test_pinned_memory_makes_way_for_a_tensor_that_needs_the_cpus_whole_limit():
    step = Step("cuda")
    trim()
    before = pinned()
    with arena(limit={"cuda": LIMIT, "cpu": 64 * MIB}, spill=True) as block:
        link = step.forward()
        assert pinned() - before > 20 * MIB
        torch.empty(64 * MIB, dtype=torch.uint8)
        assert pinned() - before < MIB
        link.backward()
    step.check()
    assert block.stats.peak_bytes == 64 * MIB


def test_sizes_that_change_do_not_pile_up_in_torchs_cache():
    trim()
    before = pinned()
    for size in (1 << shift for shift in range(17, 23)):
        value = torch.zeros(size // 4).cuda()
        with arena(limit={"cuda": LIMIT, "cpu": 32 * MIB}, spill=True):
            link = torch.empty((), device="cuda", requires_grad=True)
            for _ in range(40 * MIB // size):
                link = Layer.apply(link, value, value)
            assert pinned() - before <= 32 * MIB


@isolated
def test_a_memory_limit_holds_while_a_gpu_spills():
    model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(128)])
    batch = torch.empty(MIB, device="cuda", requires_grad=True)
    model(batch).sum().backward()
    set_memory_limit(resident() + 128 * MIB)
    for _ in range(2):
        with arena(limit={"cuda": 32 * MIB}, spill=True) as block:
            model(batch).sum().backward()
        assert moved(block, "cuda:0") > 400 * MIB
    assert 16 * MIB < pinned("peak") <= 72 * MIB


@pytest.mark.parametrize("is_idle", [False, True])
@isolated
def test_pinned_memory_makes_way_under_a_memory_limit(is_idle):
    model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(64)])
    batch = torch.empty(MIB, device="cuda", requires_grad=True)
    model(batch).sum().backward()
    set_memory_limit(resident() + 400 * MIB)
    with arena(limit={"cuda": 32 * MIB}, spill=True):
        loss = model(batch).sum()
        if is_idle:
            loss.backward()
        assert pinned() > 120 * MIB
        assert torch.ones(300 * MIB, dtype=torch.uint8)[-1] == 1
        assert pinned() < 100 * MIB


@isolated
def test_a_full_disk_is_out_of_memory_names_the_folder_and_loses_no_tensor(tmp_path):
    step = Step("cuda")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with arena(limit={"cuda": 3 * LIMIT, "cpu": 1024}, spill=tmp_path):
        link = step.forward()
        resource.setrlimit(resource.RLIMIT_FSIZE, (8 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(torch.OutOfMemoryError, match=f"{tmp_path} failed.*No tensor was lost"):
            torch.empty(40 * MIB, dtype=torch.uint8, device="cuda")
        link.backward()
    step.check()


@needs_double
@isolated
def test_nothing_deadlocks_while_torch_records_memory_history():
    """Recording takes the GIL to allocate, and a report takes each storage's lock under it."""
    model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(32)])
    batch, is_done = torch.empty(MIB // 4, device="cuda", requires_grad=True), threading.Event()
    pinned_too = {"record_pinned_host_memory": True} if torch.__version__ >= "2.15" else {}
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=64, **pinned_too)
    nodes = []

    def peek():
        while not is_done.is_set():
            for node in [*nodes]:
                assert node._raw_saved_result.data is not None

    with ThreadPoolExecutor(1) as pool:
        peeking = pool.submit(peek)
        with arena(limit={"cuda": 8 * MIB}, spill=True) as block:
            for _ in range(10):
                hidden = batch
                for layer in model:
                    hidden = layer(hidden)
                    nodes.append(hidden.grad_fn)
                nodes.clear()
        is_done.set()
    assert peeking.result() is None and moved(block, "cuda:0")
