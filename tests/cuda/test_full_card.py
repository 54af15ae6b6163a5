"""A GPU that runs out spills, with an arena or under a memory limit, or says what fills it."""

import ctypes
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from spilling import moved
from steps import FLOATS, LAYERS, Layer, Step
from torch import nn

from gpu import card_with_room, double, needs_double, needs_two_gpus, on_gpu, settle
from support import MIB, isolated, program, python, succeeds
from torcharena import arena, keep, set_memory_limit, unscoped

pytestmark = pytest.mark.usefixtures("late_work")
# Torch cuts blocks of a step's size from segments of 20 MiB. A step needs three, and gets one.
ROOM = 24


@pytest.mark.parametrize("limit", [None, "1GiB", {"cpu": "1GiB"}])
def test_a_step_that_fills_the_card_spills_whatever_its_limit(limit):
    step = Step("cuda")
    with card_with_room(ROOM):
        with pytest.raises(torch.OutOfMemoryError):
            step.forward()
        for _ in range(3):
            with arena(limit=limit, spill=True) as block:
                step.forward().backward()
            step.check()
            assert 0 < moved(block, "cuda:0") < LAYERS * 4 * FLOATS


def test_without_a_limit_a_step_that_fits_moves_nothing():
    step = Step("cuda")
    with arena(spill=True) as block:
        step.forward().backward()
    step.check()
    assert not block._spilled() and block.stats.peak_bytes == 0


def test_a_thread_that_the_block_starts_spills_too():
    step = Step("cuda")
    with card_with_room(ROOM), arena(spill=True), ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: step.forward().backward()).result()
    step.check()


@pytest.mark.parametrize("around", [torch.enable_grad, arena, lambda: arena(spill=True)])
def test_work_elsewhere_gets_the_room_of_an_arena_that_spills(around):
    def elsewhere():
        with around():
            on_gpu(40)

    step = Step("cuda")
    with card_with_room(64), arena(spill=True), ThreadPoolExecutor(1) as pool:
        link = step.forward()
        with unscoped():
            pool.submit(elsewhere).result()
        link.backward()
    step.check()


def test_nothing_moves_for_a_request_that_is_larger_than_the_card():
    step = Step("cuda")
    with arena(spill=True) as block:
        link = step.forward()
        with pytest.raises(torch.OutOfMemoryError, match="The request is to blame"):
            on_gpu(1 << 20)
        assert link.grad_fn and not block._spilled()


def test_a_report_knows_what_has_spilled_for_an_activation_and_the_card_for_full():
    step = Step("cuda")
    with card_with_room(ROOM), arena(spill=True, profile=True) as block:
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step.forward().backward()
    report = block.report()
    saved = sum(it.bytes for it in report.peak if (it.device, it.role) == ("cuda:0", "activation"))
    assert saved >= 6 * 4 * FLOATS and "Checkpointing usually costs less" in str(report)
    assert json.loads(report.to_json())["gpus"][0]["parts"]["tensors"] >= before + 6 * 4 * FLOATS


def test_a_card_with_enough_room_in_gaps_spills_until_one_is_large_enough():
    step = Step("cuda")
    with card_with_room(120), arena(spill=True) as block:
        gaps, link = [], torch.empty((), device="cuda", requires_grad=True)
        for value, found in zip(step.values, step.found, strict=True):
            link = Layer.apply(link, value, found)
            gaps.append(torch.empty_like(value))
        gaps.clear()
        assert not block._spilled()
        on_gpu(40)
        assert moved(block, "cuda:0")
        link.backward()
    step.check()


def test_what_spilling_cannot_save_is_out_of_memory_and_loses_no_tensor():
    step = Step("cuda")
    with card_with_room(ROOM), arena(spill=True):
        link = step.forward()
        with pytest.raises(torch.OutOfMemoryError, match=r"Spilling has moved out 40\.0 MiB"):
            on_gpu(2 * ROOM)
        link.backward()
    step.check()


@isolated
def test_a_memory_limit_spills_a_full_card_until_it_is_lifted():
    step = Step("cuda")
    set_memory_limit("64GiB")
    with card_with_room(ROOM):
        for around in torch.enable_grad, arena, torch.enable_grad:
            with around():
                step.forward().backward()
            step.check()
        link = step.forward()
        set_memory_limit(None)
        link.backward()
        step.check()
        with pytest.raises(torch.OutOfMemoryError):
            step.forward()


@isolated
def test_under_a_memory_limit_an_older_tensor_or_one_with_a_known_address_stays():
    def save(tensor):
        return (torch.ones((), device="cuda", requires_grad=True) * tensor).grad_fn

    older = [torch.empty(4 * MIB, device="cuda")]
    set_memory_limit("64GiB")
    newer = [torch.empty(4 * MIB, device="cuda") for _ in range(2)]
    newer[0].data_ptr()
    nodes = [save(it) for it in older + newer]
    del older, newer
    with card_with_room(2):
        on_gpu(16)
        with pytest.raises(torch.OutOfMemoryError, match=r"Spilling has moved out 16\.0 MiB"):
            on_gpu(32)
    assert all(nodes)


@needs_double
@isolated
def test_once_the_card_has_room_again_a_memory_limit_stops_copying():
    step = Step("cuda")
    set_memory_limit("64GiB")
    with card_with_room(ROOM):
        step.forward().backward()
    step.forward().backward()
    before = double.cuda_double_device_waits()
    step.forward().backward()
    assert double.cuda_double_device_waits() == before
    step.check()


UNCHANGED = """
import torch
model = torch.nn.Sequential(*[torch.nn.PReLU() for _ in range(24)]).cuda()
batch, optimizer = torch.empty(3 << 20, device="cuda"), torch.optim.SGD(model.parameters())
torch.cuda.set_per_process_memory_fraction((160 << 20) / torch.cuda.mem_get_info()[1])
for _ in range(3):
    model(batch).sum().backward()
import time; time.sleep(0.5)  # torch alone can abort if Python exits right after a CUDA backward
"""


def test_run_with_a_memory_limit_saves_an_unchanged_script_that_run_alone_explains(tmp_path):
    failed = python("-m", "torcharena", "run", "-c", UNCHANGED)
    assert failed.returncode == 1 and "A cap is to blame" in failed.stderr
    assert re.search(r"Saves about .* on cuda:0.*\n +Checkpoint", failed.stderr)
    report = tmp_path / "report.json"
    succeeds(
        python("-m", "torcharena", "run", "--memory", "8GiB", "--json", report, "-c", UNCHANGED)
    )
    assert json.loads(report.read_text())["spilled_bytes"]["cuda:0"] > 3 * 128 * MIB


def error_of(work):
    with pytest.raises(torch.OutOfMemoryError) as raised, arena():
        work()
    (text,) = raised.value.args
    assert text.startswith("CUDA out of memory. Tried to allocate")
    return text


@needs_double
def test_the_error_blames_what_has_taken_the_room(monkeypatch):
    settle()
    held = [on_gpu(900)]
    assert "Tensors are to blame" in error_of(lambda: on_gpu(200))
    held.clear()
    held += [on_gpu(16)]
    assert "Fragmentation is to blame" in error_of(lambda: on_gpu(950))
    held.clear(), settle()

    address = ctypes.c_void_p()
    double.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(900 * MIB))
    text = error_of(lambda: on_gpu(200))
    double.cudaFree(address)
    assert "900.0 MiB of context" in text and "The context and libraries are to blame" in text

    held.append(on_gpu(1))
    monkeypatch.setenv("CUDA_DOUBLE_OTHERS", "900")
    assert "Other processes are to blame" in error_of(lambda: on_gpu(200))
    monkeypatch.setenv("CUDA_DOUBLE_PID", "7")
    assert "What is outside torch is to blame" in error_of(lambda: on_gpu(200))


@isolated
def test_the_error_of_a_full_card_has_advice_for_training_once_backward_has_run():
    def advice():
        with (
            card_with_room(160),
            pytest.raises(torch.OutOfMemoryError) as raised,
            arena(profile=True),
        ):
            model(batch).sum().backward()
        return "".join(raised.value.__notes__).partition("What would help:")[2]

    model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(64)]).cuda()
    batch = torch.empty(4096, 256, device="cuda")
    assert re.search(r"Saves about .* on cuda:0.*\n.*Unless you need their gradients", advice())
    with arena(profile=True):
        model(batch).sum().backward()
    assert "Checkpoint" in advice() and "no_grad" not in advice()


@needs_double
@pytest.mark.parametrize(("others", "pid"), [(0, None), (0, 7), (100, None), (100, 7)])
def test_the_report_adds_up_to_what_the_driver_has_given_the_process(others, pid, monkeypatch):
    monkeypatch.setenv("CUDA_DOUBLE_OTHERS", str(others))
    if pid:
        monkeypatch.setenv("CUDA_DOUBLE_PID", str(pid))
    settle()
    address, before = ctypes.c_void_p(), torch.cuda.memory_stats()
    double.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(50 * MIB))
    with arena(profile=True) as block:
        on_gpu(100), on_gpu(30)
        held = keep([on_gpu(64), on_gpu(200)])
        highest = double.cuda_double_used(0)
    del held
    settle()
    report = block.report()
    double.cudaFree(address)
    (gpu,) = json.loads(report.to_json())["gpus"]
    unknown = others * MIB if pid else 0
    assert gpu["peak_bytes"] == sum(gpu["parts"].values()) == highest + unknown
    assert gpu["has_other_processes"] == bool(unknown)
    older = before.get("requested_bytes.all.current", 0)
    gaps = before.get("reserved_bytes.all.current", 0) - older
    assert list(gpu["parts"].values()) == [
        264 * MIB + older, 30 * MIB, 36 * MIB + gaps, 50 * MIB + unknown
    ]  # fmt: skip
    assert re.search(
        r"In nvidia-smi, cuda:0 reached .*\n.*tensors.*\n +30.0 MiB  idle", str(report)
    )
    assert "What nvidia-smi shows on cuda:0" in report.to_html()


@needs_double
@needs_two_gpus
def test_nothing_makes_a_context_on_another_gpu():
    source = """
        import ctypes, os, threading, torch, torcharena
        torch.cuda.set_device(1)
        model = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(24)])
        batch = torch.empty(3 << 20, device="cuda", requires_grad=True)
        ballast = torch.empty(896 << 20, dtype=torch.uint8, device="cuda")
        torcharena.set_memory_limit("64GiB")
        model(batch).sum().backward()
        with torcharena.arena(limit={"cpu": "64MiB"}, spill=True, profile=True) as block:
            loss = [model(batch).sum()]
            try:
                torch.empty(1 << 30, device="cuda")
            except torch.OutOfMemoryError:
                pass
            # A new thread starts with the first GPU as its current one.
            ours = block.report, torcharena.snapshot, torcharena.trim
            for work in loss[0].backward, loss.clear, *ours:
                thread = threading.Thread(target=work)
                thread.start(), thread.join()
                print(ctypes.CDLL(None).cuda_double_has_context(0), flush=True)
        os._exit(not block._spilled())
    """
    assert succeeds(program(source)).split() == ["0"] * 5
