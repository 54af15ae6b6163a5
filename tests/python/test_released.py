"""Using what was released, and dry runs."""

import copy
import inspect
import os
import pickle
import tempfile
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from support import isolated, place
from torcharena import ArenaWarning, ReleasedError, arena, is_released, own


def released(*shape, dtype=torch.float32):
    with arena():
        x = torch.ones(shape, dtype=dtype)
    return x


def test_the_error_gives_type_shape_lines_and_remedy():
    model = nn.Sequential(nn.Linear(4, 10))
    with arena("step"):
        logits = model(torch.ones(32, 4))
    with pytest.raises(ReleasedError) as caught:
        logits.sum()
    heading, born, ended, remedy = str(caught.value).splitlines()
    this = test_the_error_gives_type_shape_lines_and_remedy
    assert heading == "this float32 tensor of shape (32, 10) was released."
    assert born.endswith(f"{place(this, 'logits =')}   logits = model(torch.ones(32, 4))")
    assert ended.endswith(f'{place(this, "with arena")}   with arena("step"):')
    assert remedy == "To use it after the block, write keep(logits) inside it."


def test_repr_and_hash_work():
    x = released(2, dtype=torch.int64)
    assert repr(x) == str(x) == f"{x}" == "<released int64 tensor of shape (2,)>"
    assert {x: 1}[x] == 1 and isinstance(x, torch.Tensor)


USES = [
    *(len, bool, float, int, list, abs, reversed, np.asarray, copy.copy, copy.deepcopy),
    *(pickle.dumps, torch.as_tensor, torch.tensor, torch.Tensor, nn.Parameter, torch.from_dlpack),
    lambda x: x + 1,
    lambda x: 1 - x,
    lambda x: x == x,
    lambda x: x[0],
    lambda x: x.__setitem__(0, 1),
    lambda x: f"{x:.2f}",
    lambda x: torch.ones(2)[x],
    lambda x: torch.cat([torch.ones(2), x]),
    lambda x: torch.tensor([x, x]),
    lambda x: torch.add(torch.ones(2), 1, out=x),
    lambda x: torch.ones(2).copy_(x),
    lambda x: torch.ops.aten.sum.default(x),
    lambda x: torch.autograd.backward(torch.ones(2, requires_grad=True) * 2, x),
    lambda x: setattr(torch.ones(2), "data", x),
    lambda x: setattr(torch.ones(2), "grad", x),
    lambda x: setattr(x, "requires_grad", True),
    lambda x: torch.utils.swap_tensors(torch.ones(2), x),
]


def overriding(enabled):
    return torch.enable_grad() if enabled else torch._C.DisableTorchFunction()


@pytest.mark.parametrize("enabled", [True, False])
@isolated
def test_every_ordinary_use_raises(enabled):
    for index, use in enumerate(USES):
        with overriding(enabled), pytest.raises(ReleasedError):
            use(released(2))
            raise AssertionError(f"use {index} did not raise")


# These act on the process or on files, whatever they are given.
NOT_FOR_TENSORS = ("set_", "use_", "manual_seed", "seed", "compile", "load", "init_num", "fork")


def reads_as_data(result):
    if isinstance(result, torch.Tensor):
        return not is_released(result)
    return isinstance(result, torch.Size | np.ndarray | torch.UntypedStorage) or (
        isinstance(result, tuple | list) and (not result or any(map(reads_as_data, result)))
    )


def public_callables():
    spaces = [torch, torch.nn.functional, torch.linalg, torch.fft, torch.special, torch.nn.init]
    for space in spaces:
        for name, function in vars(space).items():
            is_public = not name.startswith(("_", *NOT_FOR_TENSORS))
            if is_public and inspect.isroutine(function):
                yield f"{space.__name__}.{name}", function
    for name in dir(torch.Tensor):
        member = inspect.getattr_static(torch.Tensor, name)
        is_special = name.startswith("__") and not hasattr(object, name) and "torch" not in name
        if not name.startswith("_") or is_special:
            if inspect.isdatadescriptor(member):
                yield f"Tensor.{name}", lambda tensor, member=member: member.__get__(tensor)
            elif inspect.isroutine(member):
                yield f"Tensor.{name}", getattr(torch.Tensor, name)


@pytest.mark.parametrize("enabled", [True, False])
@isolated
def test_no_public_function_or_method_crashes_or_reads_it_as_empty(enabled):
    os.chdir(tempfile.mkdtemp())
    warnings.simplefilter("ignore")
    refused, wrong = set(), []
    for name, function in list(public_callables()):
        x, live = released(2, 2), torch.ones(2, 2)
        calls = [(x,), (x, x), (x, 0), (x, (2, 2)), (x, live), (x, x, x), (x, 0, x), (live, x)]
        for number, arguments in enumerate(calls):
            try:
                with overriding(enabled):
                    result = function(*arguments)
            except ReleasedError:
                refused.add(name)
            except Exception:
                pass
            else:
                is_size = name.endswith(("numel", "dim", "len__", "nbytes", "data_ptr"))
                is_unread = (
                    result is live or "new" in name or (arguments[0] is live and ".init." in name)
                )
                if (reads_as_data(result) or is_size) and not is_unread:
                    wrong.append((name, number))
    assert not wrong, wrong
    assert len(refused) > 1000, len(refused)


def test_a_dry_run_releases_nothing_and_warns_once_per_line():
    with arena(dry_run=True) as block:
        x = torch.ones(2)
        view = x[:1]
        parameter = nn.Parameter(torch.ones(2))
    with pytest.warns(ArenaWarning) as caught:
        for _ in range(3):
            result = x + 1
        both = torch.cat([view, parameter])
    assert type(result) is torch.Tensor and result.tolist() == [2, 2] and both.requires_grad
    assert isinstance(parameter, nn.Parameter) and not is_released(x) and block.stats.released == 0
    this = test_a_dry_run_releases_nothing_and_warns_once_per_line
    lines = [f"test_released.py:{warning.lineno}" for warning in caught]
    assert lines == [place(this, "result = x"), place(this, "both =")]
    assert "would have been released" in str(caught[0].message)
    assert "keep(x)" in str(caught[0].message)


def test_a_dry_run_is_silent_about_what_would_escape():
    outer = []
    with arena(dry_run=True):
        x = torch.ones(2)
        outer.append(x)
    assert type(x) is torch.Tensor and x.sum() == 2


def test_a_dry_run_warns_of_limits_stored_tensors_and_handles():
    outer = []
    with pytest.warns(ArenaWarning, match="would have run out of memory"):
        with arena(limit=4, release="all", dry_run=True):
            outer.append(torch.ones(2))
            handle = own(nn.Identity())
    with pytest.warns(ArenaWarning, match="would have been released"):
        assert outer[0].sum() == 2
    with pytest.warns(ArenaWarning, match="would have been closed"):
        assert isinstance(handle.value, nn.Identity)
