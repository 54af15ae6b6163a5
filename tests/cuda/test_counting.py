"""Bytes on a GPU are counted as torch's allocator counts them, and limited before it is asked."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch import nn

import torcharena
from gpu import IS_DOUBLE, double, needs_two_gpus, needs_values, on_gpu, requested, settle
from support import MIB, isolated, on_a_thread, place, program, same_bits, succeeds
from torcharena import Budget, arena, keep, unscoped


def live(block, device="cuda:0"):
    return block.stats_on(device).live_bytes


def transformer(device="cuda:0"):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=needs_two_gpus)])
def test_counts_equal_torchs_through_a_training_step(count):
    devices = [f"cuda:{index}" for index in range(count)]
    settle()
    # Torch may keep their workspaces, which count in no arena.
    for device in devices:
        transformer(device)(torch.randn(4, 16, 64, device=device)).sum().backward()
    before, seen = [requested(index) for index in range(count)], set()

    def compare():
        counted = [live(block, device) for device in devices]
        assert counted == [requested(index) - before[index] for index in range(count)]
        seen.add(sum(counted))

    with arena() as block:
        stages = nn.ModuleList(transformer(device) for device in devices)
        optimizer = torch.optim.Adam(stages.parameters())
        compare()
        for _ in range(2):
            x = torch.randn(4, 16, 64)
            for stage, device in zip(stages, devices, strict=True):
                x = stage(x.to(device))
            compare()
            x.sum().backward()
            compare()
            optimizer.step()
            compare()
            optimizer.zero_grad()
            compare()
    assert len(seen) >= 5


def test_counts_equal_torchs_with_four_threads_in_backward():
    settle()
    before, together = requested(), Barrier(4)

    def train(layers):
        model = nn.Sequential(*(transformer() for _ in range(layers)))
        with arena(release="none") as block:
            for _ in range(5):
                model.zero_grad()
                loss = model(torch.randn(4, 16, 64, device="cuda")).sum()
                together.wait()
                loss.backward()
            del loss
        return block, model

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train, [1, 2, 3, 4]))
    settle()
    weights = [sum(-(-p.nbytes // 512) * 512 for p in it.parameters()) for _, it in results]
    assert [live(block) for block, _ in results] == weights
    assert requested() - before == 2 * sum(weights)


def test_random_sizes_are_counted_and_the_peak_is_their_highest_sum():
    settle()
    before, choices, held, highest = requested(), random.Random(1), [], 0
    with arena() as block:
        for _ in range(300):
            if held and choices.random() < 0.45:
                held.pop(choices.randrange(len(held)))
            else:
                held.append(on_gpu(2 ** choices.uniform(-20, 3)))
            assert live(block) == requested() - before
            highest = max(highest, live(block))
        held.clear()
    assert block.stats_on("cuda")[-2:] == (0, highest)
    assert block.stats.peak_bytes == 0


def test_a_refusal_names_its_cause_and_leaves_torchs_statistics_alone():
    with arena("step", limit={"cuda": "3MiB"}) as block:
        held = on_gpu(2)
        before = torch.cuda.memory_stats()
        with pytest.raises(torch.OutOfMemoryError) as raised:
            on_gpu(1.5)
        assert torch.cuda.memory_stats() == before
        on_gpu(1)
    for text in ['arena "step"', "CUDA", "cuda:0", "3.0 MiB", place(on_gpu, "torch.empty")]:
        assert text in str(raised.value)
    assert block.stats_on("cuda").peak_bytes == 3 * MIB


@needs_two_gpus
def test_each_device_has_its_own_limit():
    limits = {"cpu": "1MiB", "cuda": "2MiB", torch.device("cuda:1"): "4MiB", "cuda:77": 1}
    with arena(limit=limits), arena() as inner:
        held = [on_gpu(1, "cpu"), on_gpu(2), on_gpu(4, "cuda:1")]
        for device in "cpu", "cuda:0", "cuda:1":
            with pytest.raises(torch.OutOfMemoryError):
                on_gpu(0.001, device)
        with torch.cuda.device(1):
            assert live(inner, "cuda") == 4 * MIB


def test_torchs_own_failure_leaves_no_trace():
    with arena() as block, pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        on_gpu(1 << 20)
    assert block.stats_on("cuda")[-2:] == (0, 0)


@pytest.mark.parametrize("kind", [arena, Budget])
def test_one_size_limits_each_device_on_its_own(kind):
    with kind(limit="2MiB"):
        held = [torch.empty(2 * MIB, dtype=torch.uint8)]
        for device in range(torch.cuda.device_count()):
            held.append(on_gpu(2, device))
            with pytest.raises(torch.OutOfMemoryError, match=f"cuda:{device}"):
                on_gpu(1, device)


@needs_two_gpus
@pytest.mark.parametrize("kind", [arena, Budget])
def test_a_limit_covers_the_replicas_of_data_parallel(kind):
    class Hungry(nn.Module):
        def forward(self, x):
            on_gpu(8, x.device)
            return x

    model, batch = nn.DataParallel(Hungry()), torch.empty(8, 4, device="cuda")
    with kind(limit="9MiB") as block:
        model(batch)
    assert block.stats_on("cuda:1").peak_bytes >= 8 * MIB
    with pytest.raises(torch.OutOfMemoryError), kind(limit="7MiB"):
        model(batch)


def test_kept_bytes_count_and_unscoped_ones_do_not():
    settle()
    before = torcharena.stats("cuda").live_bytes
    with Budget({"cuda": "3MiB"}) as budget, arena(limit={"cuda": "3MiB"}) as block:
        held = [keep(on_gpu(1)[5:]) for _ in range(3)]
        with unscoped():
            held.append(on_gpu(8))
        assert live(block) == live(budget) == 3 * MIB
        figures = torcharena.stats("cuda")
    assert figures.live_bytes - before == 3 * MIB
    assert figures.reserved_bytes == torch.cuda.memory_reserved()


def test_any_thread_may_free_and_another_threads_allocations_are_its_own():
    with arena(release="none") as block:
        held = [on_gpu(1), on_a_thread(lambda: on_gpu(1))]
    assert live(block) == MIB
    on_a_thread(held.clear)
    assert live(block) == 0


def test_threads_that_share_a_budget_never_pass_it():
    budget = Budget({"cuda": "10MiB"})

    def work(seed):
        choices, held = random.Random(seed), []
        for _ in range(500):
            try:
                held.append(on_gpu(choices.uniform(0.1, 2)))
            except torch.OutOfMemoryError:
                held.clear()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(budget.bind(work), range(4)))
    live_bytes, peak_bytes, refusals = budget.stats_on("cuda")
    assert live_bytes == 0 and 8 * MIB < peak_bytes <= 10 * MIB and refusals > 0


def test_an_older_storage_grows_into_the_arena():
    older = on_gpu(0)
    with arena(limit={"cuda": "2MiB"}) as block:
        older.untyped_storage().resize_(MIB)
        assert live(block) == MIB
        with pytest.raises(torch.OutOfMemoryError):
            older.resize_(4 * MIB)
        older.untyped_storage().resize_(0)
        assert live(block) == 0 and older.shape == (0,)


@isolated
def test_nothing_of_ours_starts_cuda():
    calls = double.cuda_double_calls() if IS_DOUBLE else 0
    with Budget({"cuda": 1 << 20}), arena(limit={"cuda": "1MiB"}) as block:
        torch.ones(3, requires_grad=True)
        torcharena.trim()
        assert torcharena.stats("cuda").reserved_bytes == live(block, "cuda") == 0
        assert not torch.cuda.is_initialized()
        assert not IS_DOUBLE or double.cuda_double_calls() == calls
        first = torch.empty(1000, dtype=torch.uint8, device="cuda")
        assert live(block) == 1024


@needs_values
def test_training_has_the_same_bits():
    def train(block):
        torch.manual_seed(0)
        model = transformer()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(5):
            with block(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
                loss = model(torch.randn(4, 16, 64, device="cuda")).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.parameters()

    assert same_bits(train(lambda: arena(limit={"cuda": "1GiB"})), train(torch.enable_grad))


@pytest.mark.parametrize("is_unified", "01")
def test_workspaces_that_torch_keeps_fill_no_budget(is_unified):
    source = """
        import os, threading, torch, torcharena
        budget, all_done = torcharena.Budget({"cuda": "1MiB"}), threading.Barrier(5, timeout=60)
        layer, x = torch.nn.Linear(8, 8).cuda().requires_grad_(False), torch.ones(8, 8).cuda()

        def request(number):
            with budget, torch.cuda.stream(torch.cuda.Stream()):
                layer(x) if number % 2 else x @ x
            all_done.wait()

        for number in range(4):
            threading.Thread(target=request, args=[number]).start()
        all_done.wait()
        print(budget.stats_on("cuda").live_bytes, torch.cuda.memory_allocated() >> 22 > 0)
    """
    settings = {"TORCH_CUBLAS_WORKSPACE_CACHE": "1", "TORCH_CUBLASLT_UNIFIED_WORKSPACE": is_unified}
    assert succeeds(program(source, **settings)).split() == ["0", "True"]


def test_a_percentage_is_of_each_gpus_own_memory_and_starts_nothing():
    source = """
        import torch, torcharena
        for limit in "10%", {"cuda": "10%"}, {"cuda": 512, "cuda:0": "10%"}:
            with torcharena.arena(limit=limit):
                print(torch.cuda.is_initialized())
                tenth = torch.cuda.mem_get_info()[1] // 10 // 512 * 512
                torch.empty(tenth, dtype=torch.uint8, device="cuda")
                try:
                    torch.empty(tenth + 512, dtype=torch.uint8, device="cuda")
                except torch.OutOfMemoryError:
                    print("refused")
    """
    assert succeeds(program(source)).split() == ["False", "refused", *["True", "refused"] * 2]
