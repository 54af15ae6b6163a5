"""What the library keeps does not grow with the number of arenas or of lines compiled."""

import ctypes
import queue
import threading

import pytest
import torch
from torch import nn

from support import MIB, isolated
from torcharena import arena, is_released, own


def heap_in_use():
    class Info(ctypes.Structure):
        _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Info
    info = mallinfo2()
    return info.field4 + info.field7  # in mapped chunks, and in the heaps


def overlapping(count):
    old = arena().__enter__()
    for _ in range(count):
        new = arena().__enter__()
        old.__exit__(None, None, None)
        old = new
    return old


def compiled_afresh(count):
    for number in range(count):
        code = compile("with arena():\n x = torch.empty(1)", f"<cell {count} {number}>", "exec")
        exec(code, {"arena": arena, "torch": torch})


def closed_on_another_thread(count):
    def generate():
        with arena():
            yield

    jobs = queue.Queue(100)
    closer = threading.Thread(target=lambda: [job.close() for job in iter(jobs.get, None)] and None)
    closer.start()
    for _ in range(count):
        next(job := generate())
        jobs.put(job)
    jobs.put(None), closer.join()


@pytest.mark.parametrize("job", [overlapping, compiled_afresh, closed_on_another_thread])
@isolated
def test_nothing_is_kept_for_each_arena(job):
    first = job(2000)
    before = heap_in_use()
    second = job(30_000)
    assert heap_in_use() - before < MIB


@isolated
def test_arenas_nest_deeper_than_a_stack_could_recurse():
    blocks = [arena().__enter__() for _ in range(200_000)]
    innermost, x = blocks[-1], torch.ones(10)
    while blocks:
        blocks.pop().__exit__(None, None, None)
    assert innermost.stats.live_bytes == 40
    del innermost, x


@pytest.mark.parametrize("share", ["weight", "layer", "gradient", "list"])
def test_a_module_that_nothing_else_names_still_spares_what_another_handle_owns(share):
    first, second = own(nn.Sequential(nn.Linear(2, 2))), own(nn.Sequential(nn.Linear(2, 2)))
    if share == "weight":
        second.value[0].weight = first.value[0].weight
    elif share == "layer":
        second.value.append(first.value[0])
    elif share == "gradient":
        second.value[0].bias.grad = first.value[0].bias.grad = torch.ones(2)
    else:
        first.value.cache = second.value.cache = [torch.ones(2)]
    first.close()
    with second as model:
        gradients = [it.grad for it in model.parameters() if it.grad is not None]
        assert not any(
            map(is_released, [*model.parameters(), *gradients, *vars(model).get("cache", [])])
        )
