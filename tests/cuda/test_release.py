"""Release on a GPU."""

import pytest
import torch
from test_devices import (  # noqa: F401
    test_leaks_are_found,
    test_locals_go,
    test_models_close_and_graphs_are_freed,
)

from gpu import on_gpu, settle
from torcharena import arena


@pytest.fixture
def device():
    return "cuda"


def test_gpu_memory_goes_at_the_end_of_the_block():
    settle()
    before = torch.cuda.memory_allocated()
    with arena():
        x = on_gpu(4)
        assert torch.cuda.memory_allocated() > before
    assert torch.cuda.memory_allocated() == before
