"""A model that is compiled block by block spills. One that is compiled whole says why it cannot."""

import importlib

import pytest
import torch
from spilling import moved, train
from torch import nn

from gpu import IS_DOUBLE, card_with_room
from support import MIB, isolated, same_bits
from torcharena import arena, keep, set_memory_limit

# Autograd saves 192 MiB, and cuBLAS may want 32 more for a moment.
LIMIT = 96 * MIB


def model_and_batch():
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(24))
    return nn.Sequential(*blocks).cuda(), torch.randn(4096, 256).cuda()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@isolated
def test_compiled_blocks_spill_under_a_limit_and_on_a_full_card(backend):
    set_memory_limit("64GiB")
    # Triton's own launcher asks each tensor for its address.
    importlib.import_module("torch._inductor.config").use_static_cuda_launcher = False
    model, batch = model_and_batch()
    for block in model:
        block.compile(backend=backend)
    expected = train(model, batch)
    with arena(limit={"cuda": LIMIT}, spill=True) as step:
        found = keep(train(model, batch))
    assert moved(step, "cuda:0") > LIMIT and (IS_DOUBLE or same_bits(found, expected))
    with card_with_room(140):
        found = train(model, batch)
    assert IS_DOUBLE or same_bits(found, expected)


@isolated
def test_the_error_in_a_whole_compiled_graph_names_what_works():
    def message(**options):
        with pytest.raises(torch.OutOfMemoryError) as raised, arena(**options):
            train(compiled, batch)
        return str(raised.value)

    model, batch = model_and_batch()
    compiled = torch.compile(model, backend="aot_eager")
    train(compiled, batch)
    assert "block by block" in message(limit=LIMIT, spill=True)
    assert "block by block" not in message(limit=LIMIT)
    with card_with_room(100):
        assert "block by block" in message(spill=True)
