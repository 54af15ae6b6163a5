"""Release does not depend on the device. `tests/cuda/test_release.py` repeats these on a GPU."""

import pytest
import torch
from torch import nn

from torcharena import LeakError, ReleasedError, arena, is_released, leak_check, own


@pytest.fixture
def device():
    return "meta"


def test_locals_go(device):
    stored = []
    with arena() as block:
        x = torch.ones(1000, 1000, device=device)
        stored.append(x + 1)
    assert stored[0].device.type == device and block.stats.released == 1
    with pytest.raises(ReleasedError, match=r"\(1000, 1000\)"):
        x.device


def test_a_limit_refuses_on_the_cpu_what_it_lets_an_uncounted_device_have():
    with arena(limit=1024) as block:
        torch.ones(1000, 1000, device="meta") + 1
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(1000, 1000)
    assert block.stats.peak_bytes <= 1024


def test_models_close_and_graphs_are_freed(device):
    losses = []
    with own(nn.Linear(4, 4, device=device)) as model:
        with arena(free_graphs=True):
            losses.append(model(torch.ones(4, device=device)).sum())
        with pytest.raises(ReleasedError, match="free_graphs"):
            losses[0].backward()
    assert is_released(model.weight)


def test_leaks_are_found(device):
    stored = []
    with pytest.raises(LeakError, match=r"stored\[0\]"), leak_check():
        stored.append(torch.ones(4, device=device))


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        lambda it: torch.nested.as_nested_tensor([it, it], layout=torch.jagged),
    ],
)
def test_other_layouts_are_released(convert):
    with arena() as block:
        x = convert(torch.eye(64))
    assert is_released(x) and block.stats.live_bytes < 1024
