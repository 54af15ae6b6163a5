"""What the pool does for the process's memory, and the settings that change it."""

import gc
import random
import re
import resource
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, on_a_thread, program, resident, succeeds
from torcharena import arena, keep, stats, trim


@isolated
def test_process_totals_are_exact():
    outside = mebibytes(1)
    assert stats() == (0, 0, 0, 0)
    with arena():
        kept = keep(torch.ones(100))
        local = mebibytes(2)
        assert kept.data_ptr() % 64 == local.data_ptr() % 64 == 0
        assert stats()[:2] == (2, 2 * MIB + 400)
    del local
    assert stats()[:3] == (1, 400, 2 * MIB + 400) and stats().reserved_bytes > 2 * MIB
    del kept
    trim()
    assert stats() == (0, 0, 2 * MIB + 400, 0)


@isolated
def test_a_block_can_grow_and_be_freed_on_any_thread_after_its_arena():
    outer = []
    with arena() as block:
        outer += [torch.ones(4), mebibytes(1)]
    outer[0].resize_(1000)
    assert outer[0][:4].sum() == 4 and block.stats.live_bytes == MIB
    on_a_thread(outer.clear)
    assert block.stats.live_bytes == stats().live_bytes == 0


@isolated
def test_small_survivors_do_not_fragment_the_heap():
    torch.set_num_threads(1)
    model, answers = nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 3)), []
    before = resident()
    for _ in range(600):
        with arena(), torch.no_grad():
            answers.append(model(torch.randn(128, 8)).argmax(1))
    assert resident() - before < 30 * MIB and stats().live_bytes == 600 * 128 * 8


@isolated
def test_varying_shapes_do_not_fragment_the_heap():
    torch.set_num_threads(1)
    model, lengths = nn.Sequential(nn.Conv1d(24, 96, 3), nn.Conv1d(96, 4, 3)), random.Random(1)
    before = resident()
    for _ in range(300):
        with arena(), torch.no_grad():
            model(torch.randn(2, 24, lengths.randint(400, 9000)))
    assert resident() - before < 100 * MIB and stats().peak_bytes > 4 * MIB


@pytest.mark.parametrize("trims", [False, True])
@isolated
def test_idle_memory_goes_back_by_itself_or_on_trim(trims):
    before, norms = resident(), []
    with arena():
        layers = nn.Sequential(*(nn.Linear(900, 900) for _ in range(60)))
        norms += [layer.weight.detach().norm(dim=1) for layer in layers]
        assert stats().reserved_bytes > 180 * MIB and resident() - before > 150 * MIB
        del layers
    gc.collect()
    if trims:
        trim()
    else:
        deadline = time.monotonic() + 60
        while stats().reserved_bytes > 4 * MIB and time.monotonic() < deadline:
            time.sleep(0.1)
    assert resident() - before < 30 * MIB and stats().reserved_bytes <= 4 * MIB


@isolated
def test_large_activations_fault_no_pages_once_warm():
    def step():
        with arena():
            mebibytes(40).exp().relu()

    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    step(), step()
    before = faults()
    for _ in range(10):
        step()
    assert faults() - before < 10 * 100


@isolated
def test_under_an_address_space_limit_budgets_still_work():
    torch.ones(1 << 20).sum()
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 1024 * MIB,) * 2)
    with arena(limit="300MiB") as block:
        large = mebibytes(200)
        assert nn.Conv2d(3, 8, 3)(torch.ones(4, 3, 32, 32)).shape == (4, 8, 30, 30)
        with pytest.raises(torch.OutOfMemoryError):
            mebibytes(200)
    assert block.stats.peak_bytes >= 200 * MIB and stats().live_bytes == 0
    assert mebibytes(600).numel()


@pytest.mark.parametrize("size", [1 << 44, 1 << 62])
@isolated
def test_an_absurd_size_is_out_of_memory(size):
    with arena() as block, pytest.raises(torch.OutOfMemoryError, match=r" out of memory\."):
        torch.empty(size, dtype=torch.uint8)
    assert block.stats.peak_bytes == 0


@isolated
def test_a_collection_at_every_allocation_is_safe():
    model = nn.Linear(4, 4)
    gc.freeze(), gc.set_threshold(1, 1, 1)
    for _ in range(300):
        with arena() as block:
            cycle = [model(torch.ones(2, 4)).unbind()]
            cycle.append(cycle)
            local = torch.ones(1)
        assert block.stats.released == 1


def test_off_does_nothing_but_handles_still_work():
    source = """
        import torch
        from torcharena import *
        with arena(limit=1, release="all") as block, leak_check():
            x = block.adopt(keep(block.escape(torch.ones(9))))
        assert x.sum() == 9 and block.stats.born == 0 and stats() == (0, 0, 0, 0)
        release(x)
        with own(torch.nn.Linear(2, 2)) as model, Resource(5, print):
            pass
        assert is_released(x) and is_released(model.weight) and stats() == (0, 0, 0, 0)
    """
    assert succeeds(program(source, TORCHARENA="off")) == "5\n"


def test_poison_shows_fresh_and_freed_memory():
    source = """
        import ctypes, math, torch
        from torcharena import arena
        for count in (16, 1 << 20):
            with arena():
                for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
                    assert torch.empty(count, dtype=dtype).isnan().all()
                x = torch.ones(count)
                stale = ctypes.c_float.from_address(x.data_ptr())
                assert stale.value == 1
            del x
            assert math.isnan(stale.value)
    """
    succeeds(program(source, TORCHARENA="poison"))


def test_off_says_so_where_a_limit_or_a_check_does_nothing():
    source = """
        from torcharena import Budget, arena, leak_check
        for _ in range(2):
            with arena(), arena(limit=1), Budget(1), leak_check():
                pass
    """
    said = program(source, TORCHARENA="off").stderr
    assert re.findall("so this (.*) does nothing", said) == ["limit", "Budget", "leak_check()"]
