"""What backward does on autograd's own threads belongs to its caller."""

import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from gpu import needs_two_gpus, on_gpu
from support import MIB, program, succeeds
from torcharena import Budget, LeakError, arena, is_released, leak_check, unscoped


def weight_with(hook=None, device="cuda:0"):
    """Its gradient takes 4 MiB."""
    weight = torch.ones(MIB, device=device, requires_grad=True)
    if hook:
        weight.register_hook(lambda gradient: hook() and None)
    return weight


@pytest.mark.parametrize("kind", [arena, lambda: Budget(None)])
def test_its_bytes_are_the_callers_for_that_call_alone(kind):
    threads = []
    weight = weight_with(lambda: threads.append(threading.get_ident()))
    loss = (weight * 2).sum()
    with kind() as block:
        loss.backward()
    assert threads != [threading.get_ident()]
    assert block.stats_on("cuda").live_bytes == 4 * MIB
    weight.grad = None
    (weight * 2).sum().backward()
    assert block.stats_on("cuda").live_bytes == 0


@pytest.mark.parametrize("kind", [arena, Budget])
def test_it_is_refused_by_name_and_the_next_pass_works(kind):
    weight = weight_with()
    loss = (weight * 2).sum()
    with pytest.raises(torch.OutOfMemoryError, match='"tight"'):
        with kind(limit={"cuda": "1MiB"}, name="tight"), arena():
            loss.backward()
    (weight * 2).sum().backward()
    assert weight.grad is not None


@needs_two_gpus
def test_a_pass_inside_a_pass_is_followed_across_devices():
    first, second = weight_with(), weight_with(device="cuda:1")
    loss = checkpoint(lambda it: ((it * 2).to("cuda:1") * second).sum(), first, use_reentrant=True)
    with arena() as block:
        loss.backward()
    assert [block.stats_on(f"cuda:{it}").live_bytes for it in (0, 1)] == [4 * MIB] * 2


def test_what_a_hook_makes_is_born_in_the_callers_arena():
    stored = []
    weight = weight_with(lambda: stored.extend([on_gpu(1), on_gpu(2, "cpu")]))
    loss = weight.sum()
    with arena(release="all") as block:
        loss.backward()
        assert block.stats.live_bytes == 2 * MIB
    assert len(stored) == 2 and all(map(is_released, stored))
    with pytest.raises(LeakError, match="stored"), leak_check():
        weight.sum().backward()


def test_a_hook_may_open_blocks_of_its_own():
    stored, budget = [], Budget(None)

    def hook():
        with unscoped():
            stored.append(on_gpu(1))
        with budget, arena() as inner:
            stored.append(on_gpu(2))
        stored.append(on_gpu(8))
        assert inner.stats_on("cuda").live_bytes == budget.stats_on("cuda").live_bytes == 2 * MIB

    weight = weight_with(hook)
    loss = (weight * 2).sum()
    with Budget(None) as around, arena() as block:
        loss.backward()
    assert block.stats_on("cuda").live_bytes == around.stats_on("cuda").live_bytes == 14 * MIB


FIRST_USE = """
    import pytest, torch
    from torcharena import arena

    result = torch.ones(1 << 20, device="cuda", requires_grad=True) * 2
    gradient = torch.ones_like(result)
    with pytest.raises(torch.OutOfMemoryError), arena(limit={"cuda": "1MiB"}):
        result.backward(gradient)
"""


def test_it_is_limited_even_as_the_first_thing_in_the_first_arena():
    succeeds(program(FIRST_USE))
