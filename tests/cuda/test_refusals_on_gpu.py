"""A refusal on a GPU leaves tensors whole, and frees the failed pass."""

import pytest
import test_refusals
import torch

from support import MIB, isolated, python, succeeds
from torcharena import Budget


@pytest.mark.parametrize("way", test_refusals.GROWTH)
@isolated
def test_a_refused_growth_leaves_the_tensor_as_it_was(way):
    test_refusals.refuse_growth(way, "cuda")


def test_a_refusal_on_autograds_thread_leaves_none_of_the_graph_charged():
    weight, refusals = torch.empty(MIB // 4, device="cuda", requires_grad=True), 0

    def step():
        hidden = weight.exp().exp()
        torch.autograd.grad(hidden.exp().sum() + hidden.sin().sum(), weight)

    for mebibytes in range(1, 9):
        try:
            with Budget(mebibytes * MIB) as budget:
                step()
        except torch.OutOfMemoryError:
            assert budget.stats_on("cuda").live_bytes == 0
            refusals += 1
    assert 3 < refusals < 8


@pytest.mark.parametrize("flags", [["1MiB"], ["1MiB", "--limit", "cpu=1GiB"]])
def test_a_bare_size_limits_a_gpu_under_run(flags):
    code = "import torch; torch.empty(1 << 20, device='cuda')"
    assert (
        "of CUDA memory on cuda:0"
        in python("-m", "torcharena", "run", "--limit", *flags, "-c", code).stderr
    )
    succeeds(
        python("-m", "torcharena", "run", "--limit", *flags, "--limit", "cuda=8MiB", "-c", code)
    )
