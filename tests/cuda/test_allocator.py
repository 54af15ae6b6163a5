"""Torch's allocator stays in charge, so all that builds on it goes on working."""

import gc
import os
import subprocess
from pathlib import Path

import pytest
import torch

from gpu import IS_DOUBLE, double, on_gpu, settle
from support import MIB, isolated, program, succeeds
from torcharena import arena, trim


def live(block):
    return block.stats_on("cuda").live_bytes


def test_a_block_that_another_stream_uses_is_not_reused():
    settle()
    stream = torch.cuda.Stream()
    with arena() as block:
        x = on_gpu(1)
        x.record_stream(stream)
        address = x.data_ptr()
        if IS_DOUBLE:
            double.cuda_double_set_busy(1)
        else:
            with stream:
                torch.cuda._sleep(10**9)
    del x
    following = on_gpu(1).data_ptr()
    if IS_DOUBLE:
        double.cuda_double_set_busy(0)
    assert following != address and live(block) == 0


def test_raw_allocations_count():
    with arena(limit={"cuda": "2MiB"}) as block:
        address = torch.cuda.caching_allocator_alloc(MIB)
        with pytest.raises(torch.OutOfMemoryError):
            torch.cuda.caching_allocator_alloc(2 * MIB)
        assert live(block) == MIB
        torch.cuda.caching_allocator_delete(address)
        assert live(block) == 0


def test_a_block_keeps_torchs_deleter_and_is_refunded_whoever_replaces_that():
    with arena() as block:
        x = on_gpu(1)
        storage = x.untyped_storage()._cdata
        assert torch._C._has_Standard_Deleter(storage)
        torch._C._free_And_Remove_DeleterFn(storage)
        assert live(block) == 0
        original = on_gpu(1)
        copy = torch._lazy_clone(original)
        assert live(block) == MIB
        copy.zero_()
        assert live(block) == 2 * MIB
    assert live(block) == 0


def test_a_mempool_is_used_and_limited():
    pool = torch.cuda.MemPool()
    with arena(limit={"cuda": "2MiB"}) as block, torch.cuda.use_mem_pool(pool):
        x = on_gpu(1)
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(2)
        assert live(block) == MIB
    assert len(pool.snapshot()) == 1 and live(block) == 0


def test_torchs_history_has_the_users_frames():
    torch.cuda.memory._record_memory_history(stacks="python")
    with arena():
        on_gpu(1)
    events = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    assert [it["frames"][0]["name"] for it in events if it["action"] == "alloc"] == ["on_gpu"]


@pytest.mark.filterwarnings("ignore::UserWarning:torch.profiler")
def test_the_profiler_sees_memory_and_may_step_inside_a_block():
    def look(profile):
        backward = [it for it in profile.events() if "MulBackward" in it.name]
        seen.append(max(it.device_memory_usage for it in backward))

    weight, seen = torch.ones(1024, device="cuda", requires_grad=True), []
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=2)
    with torch.profiler.profile(profile_memory=True, schedule=schedule, on_trace_ready=look) as it:
        for _ in range(7):
            weight.grad = None
            with arena() as block:
                (weight * 2).sum().backward()
                it.step()
            assert live(block) == 4096
    assert seen == [4096, 4096]


def receive(queue):
    assert queue.get().shape == (MIB,)


def test_a_block_that_was_sent_counts_until_its_receiver_is_done():
    processes = torch.multiprocessing.get_context("spawn")
    queue = processes.SimpleQueue()
    with arena() as block:
        queue.put(on_gpu(1))
    assert live(block) == MIB
    child = processes.Process(target=receive, args=(queue,))
    child.start()
    child.join()
    torch.cuda.ipc_collect()
    assert child.exitcode == 0 and live(block) == 0


@isolated
def test_a_forked_child_may_drop_a_counted_block():
    with arena(release="none") as block:
        held = [on_gpu(1)]
    if (child := os.fork()) == 0:
        held.clear()
        os._exit(live(block) != 0)
    assert os.waitpid(child, 0)[1] == 0 and live(block) == MIB


def test_uncached_blocks_count():
    torch.cuda.caching_allocator_enable(False)
    try:
        with arena(release="none") as block:
            held = [on_gpu(1)]
    finally:
        torch.cuda.caching_allocator_enable(True)
    assert live(block) == MIB
    held.clear()
    assert live(block) == 0


def test_trim_empties_torchs_cache_unless_a_capture_is_open():
    settle()
    before, x = torch.cuda.memory_reserved(), on_gpu(64)
    del x
    trim()
    assert torch.cuda.memory_reserved() == before
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    on_gpu(64)
    with stream:
        graph.capture_begin()
        on_gpu(1).zero_()
        reserved = torch.cuda.memory_reserved()
        trim()
        assert torch.cuda.memory_reserved() == reserved
        graph.capture_end()
    del graph
    gc.collect()


def test_trim_is_harmless_while_a_mempool_is_in_use():
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream()
    on_gpu(1).record_stream(stream)
    with torch.cuda.use_mem_pool(pool):
        held = on_gpu(4)
        trim()
    assert sum(segment["allocated_size"] for segment in pool.snapshot()) == held.nbytes
    del held


OTHER_BACKEND = """
    import os, pytest, torch
    from torcharena import arena

    weight = None
    with arena(limit={"cuda": "16MiB"}) as block:
        if library := os.environ.get("PLUGGABLE"):
            allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
            torch.cuda.memory.change_current_allocator(allocator)
        weight = torch.ones(1 << 20, device="cuda", requires_grad=True)
        (weight * 2).sum().backward()
        weight.record_stream(torch.cuda.Stream())
        address = torch.cuda.caching_allocator_alloc(1 << 20)
        assert block.stats_on("cuda").live_bytes == 9 << 20
        with pytest.raises(torch.OutOfMemoryError, match="limit"):
            torch.ones(2 << 20, device="cuda")
        torch.cuda.caching_allocator_delete(address)
        del weight
        assert block.stats_on("cuda").live_bytes == 0
"""


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_backends_are_counted_and_limited(setting):
    succeeds(program(OTHER_BACKEND, PYTORCH_CUDA_ALLOC_CONF=setting))


def test_a_pluggable_allocator_is_too_even_if_it_comes_late(tmp_path):
    library = tmp_path / "allocator.so"
    source = Path(__file__).with_name("pluggable.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    succeeds(program(OTHER_BACKEND, PLUGGABLE=str(library)))
