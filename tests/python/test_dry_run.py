"""A dry run only warns: every use gives what it gives without an arena."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

from support import isolated, on_a_thread
from torcharena import ArenaWarning, arena


def swap(x):
    other = torch.zeros(3)
    torch.utils.swap_tensors(x, other)
    return other + x


USES = {
    "Parameter": nn.Parameter,
    "swap_tensors": swap,
    "trace": lambda x: torch.jit.trace(lambda a: a + 1, x)(x),
    "compile": lambda x: torch.compile(lambda a: a + 1, backend="eager", fullgraph=True)(x),
    "vmap": lambda x: torch.vmap(torch.sin)(x),
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)) + x,
    "list": lambda x: torch.stack([torch.ones(3), x]),
    "thread": lambda x: on_a_thread(lambda: x + 1),
}
if not hasattr(torch.jit, "trace"):
    del USES["trace"]


@pytest.mark.parametrize("use", USES)
@isolated
def test_a_use_warns_and_gives_the_result_of_a_plain_run(use):
    with arena(dry_run=True):
        x = torch.arange(3.0)
    assert type(x) is torch.Tensor and vars(x) == {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, actual = USES[use](torch.arange(3.0)), USES[use](x)
    assert type(actual) is type(expected) and vars(actual) == vars(expected)
    assert torch.equal(actual, expected)
    assert any(warning.category is ArenaWarning for warning in caught)


@pytest.mark.parametrize("code", ["x.shape", "len(x)", "x.grad", "x.numel()"])
@isolated
def test_a_use_that_runs_no_operator_warns_too(code):
    with arena(dry_run=True):
        x = torch.ones(3)
    with pytest.warns(ArenaWarning, match="would have been released"):
        assert eval(code) == eval(code, {"x": torch.ones(3)})


def test_an_alias_that_a_real_run_would_spare_is_silent():
    with arena(dry_run=True):
        x = torch.ones(3)
    with pytest.warns(ArenaWarning, match="would have been released"):
        alias = x.detach()
    assert alias.sum() == 3
