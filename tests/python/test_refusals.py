"""After a refusal every tensor is whole, and the failed work's memory is free."""

import asyncio
import contextlib
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, python, succeeds
from torcharena import Budget, arena, is_released

limits = pytest.mark.parametrize("limited", [Budget, arena], ids=["budget", "arena"])

GROWTH = {
    "resize_": lambda x, big: x.resize_(MIB, 2),
    "resize_as_": lambda x, big: x.resize_as_(big),
    "torch.resize_as_": lambda x, big: torch.resize_as_(x, big),
    "aten.resize_": lambda x, big: torch.ops.aten.resize_(x, big.shape),
    "set_": lambda x, big: x.set_(x.untyped_storage(), 0, big.shape),
    "set_ to another storage": lambda x, big: x.set_(big[:1].clone().untyped_storage(), 0, (MIB,)),
    "out=": lambda x, big: torch.add(big, 1, out=x),
    "cat into out=": lambda x, big: torch.cat([big, big], out=x),
}


def refuse_growth(way, device):
    big, values = torch.empty(MIB, device=device), torch.arange(12.0)
    x = values.to(device, copy=True).view(3, 4).t()[1:]
    x = x[:0] if "out=" in way else x
    before = (x.shape, x.stride(), x.storage_offset(), x.untyped_storage().data_ptr())
    with pytest.raises(torch.OutOfMemoryError), arena(limit="1MiB"):
        GROWTH[way](x, big)
    assert (x.shape, x.stride(), x.storage_offset(), x.untyped_storage().data_ptr()) == before
    assert x.as_strided((12,), (1,), 0).cpu().equal(values)
    GROWTH[way](x, big)
    assert x.untyped_storage().nbytes() >= x.nbytes >= big.nbytes


@pytest.mark.parametrize("way", GROWTH)
@isolated
def test_a_refused_growth_leaves_the_tensor_as_it_was_even_one_from_before_any_arena(way):
    refuse_growth(way, "cpu")


MERGES = {
    "out=": lambda x, big: torch.add(big, big, out=x),
    "add_": lambda x, big: x.add_(big),
    "mul_": lambda x, big: x.mul_(big),
    "resize_as_sparse_": lambda x, big: x.resize_as_sparse_(big).copy_(big),
}


@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
@pytest.mark.parametrize("way", MERGES)
@isolated
def test_a_refusal_leaves_a_sparse_tensor_as_it_was(way, layout):
    warnings.simplefilter("ignore", UserWarning)
    big, small = (
        it.to_sparse(layout=getattr(torch, layout)) for it in (torch.ones(64, 64), torch.eye(64))
    )
    expected, refusals = MERGES[way](small.clone(), big).to_dense(), 0
    for limit in range(1000, 200_000, 4000):
        x = small.clone()
        try:
            with Budget(limit):
                MERGES[way](x, big)
        except torch.OutOfMemoryError:
            refusals += 1
            assert way == "resize_as_sparse_" or x.to_dense().equal(torch.eye(64))
            MERGES[way](x, big)
        assert x.to_dense().equal(expected)
    assert refusals


@pytest.mark.parametrize("method", ["scatter_reduce_", "index_reduce_"])
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_refused_mean_in_place_has_added_nothing(method):
    index, source = torch.arange(1000), torch.ones(1000)
    for limit in 100, 5000:
        x = torch.ones(1000)
        with pytest.raises(torch.OutOfMemoryError), Budget(limit):
            getattr(x, method)(0, index, source, "mean")
        assert x.equal(source)


def test_an_error_from_a_handlers_helper_keeps_only_its_own_variables():
    def work():
        return mebibytes(1) + (hidden := mebibytes(1)) + hidden

    def abort(status):
        raise ValueError

    def handle(request):
        try:
            work()
        except torch.OutOfMemoryError:
            abort(413)

    with pytest.raises(ValueError) as caught, Budget("2MiB") as budget:
        handle("text")
    assert budget.stats.live_bytes == 0
    assert [it.locals for it in caught.traceback[1:]][-1] == {"status": 413}
    assert caught.traceback[1].locals["request"] == "text"


@isolated
def test_a_refused_first_write_to_a_lazy_clone_can_be_tried_again():
    with Budget(None) as budget:
        source = mebibytes(2)
        clones = [torch._lazy_clone(source) for _ in range(2)]
        for written in clones[0], source, clones[0]:
            with pytest.raises(torch.OutOfMemoryError), Budget("1MiB"):
                written.add_(1)
        clones[0].add_(1), source.add_(2)
        assert [it.unique().item() for it in (source, *clones)] == [3, 2, 1]
    del source, clones, written
    assert budget.stats.live_bytes == 0


@limits
@pytest.mark.parametrize("has_hooks", [False, True])
def test_every_refusal_in_a_step_frees_all_of_it_before_the_handler_runs(limited, has_hooks):
    body, heads = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64)), nn.Linear(64, 64)
    batch, refusals = torch.ones(64, 8), 0
    for layer in [body, *body] * has_hooks:
        layer.register_forward_hook(lambda *_: None)

    def step():
        hidden = body(batch)
        (hidden.square().mean() + heads(hidden).exp().sum()).backward()

    for limit in range(4096, 1 << 18, 4096):
        try:
            with limited(limit=limit) as block:
                step()
        except torch.OutOfMemoryError:
            body.zero_grad(), heads.zero_grad()
            assert block.stats.live_bytes == 0, limit
            refusals += 1
    assert 20 < refusals < 60


def predict():
    hidden = torch.ones(200_000)
    return hidden + 1


def as_a_cause():
    held = torch.ones(100)
    try:
        predict()
    except torch.OutOfMemoryError as error:
        raise ValueError("too large") from error


def from_its_handler():
    held = torch.ones(100)
    try:
        predict()
    except torch.OutOfMemoryError:
        raise ValueError("too large") from None


def in_nested_groups():
    async def group(work):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work)

    asyncio.run(group(group(asyncio.to_thread(as_a_cause))))


def through_torchscript():
    if not hasattr(torch.jit, "CompilationUnit"):
        pytest.skip("this torch has no TorchScript")
    hidden = torch.ones(200_000)
    torch.jit.CompilationUnit("def add(x):\n    return x + 1\n").add(hidden)


@limits
@pytest.mark.parametrize(
    "work", [as_a_cause, from_its_handler, in_nested_groups, through_torchscript]
)
def test_a_refusal_that_is_wrapped_in_another_error_frees_the_failed_calls(limited, work):
    with pytest.raises(Exception) as caught, limited(limit="1MiB") as block:
        local = torch.ones(0)
        work()
    assert not isinstance(caught.value, torch.OutOfMemoryError)
    assert "its limit is 1.0 MiB" in "".join(
        traceback.format_exception(caught.value.__context__ or caught.value)
    )
    assert block.stats.live_bytes == 0 < block.stats.peak_bytes
    assert is_released(local) == (limited is arena)


def fetch(message):
    request = {"id": 7}
    raise RuntimeError(message)


def retry_and_fail(message):
    try:
        predict()
    except torch.OutOfMemoryError:
        fetch(message)


@limits
@pytest.mark.parametrize("work", [fetch, retry_and_fail])
@pytest.mark.parametrize("words", ["The database is out of memory.", "can't allocate memory"])
def test_another_error_keeps_its_variables_whatever_it_says(limited, work, words):
    with pytest.raises(RuntimeError) as caught, limited(limit="1MiB"):
        local = torch.ones(1)
        work(words)
    *_, (frame, _) = traceback.walk_tb(caught.value.__traceback__)
    assert frame.f_locals["request"] == {"id": 7} and local == 1


def test_errors_that_cause_each_other_end_the_search():
    first, second = KeyError(), MemoryError()
    first.__cause__, second.__cause__ = second, first
    with contextlib.suppress(KeyError), arena():
        local = torch.ones(1)
        raise first
    assert is_released(local)


def test_a_seeded_slice_of_torchs_operators_survives_each_refusal():
    sweep = Path(__file__).with_name("sweep.py")
    assert " 0 failed" in succeeds(python(sweep, "--operators", 60, "--samples", 3))
