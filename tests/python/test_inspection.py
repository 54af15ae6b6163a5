"""`snapshot()`, the difference of two, and `why_alive()`."""

import atexit
import collections
import copy
import functools
import gc
import json
import pickle
import threading
import types
import weakref

import pytest
import torch
from torch import nn

from support import MIB, isolated, program, succeeds
from torcharena import LeakError, Report, arena, keep, leak_check, snapshot, why_alive


@pytest.fixture
def device():
    return "cpu"


def sizes(report, start=""):
    """Of the groups whose holders begin so."""
    groups = [it for it in report.groups if (it.holder or "").startswith(start)]
    return {it.holder: it.total_bytes for it in groups}


def test_a_snapshot_needs_no_arena():
    source = """
        import torch
        rows, model = [torch.ones(256) for _ in range(3)], torch.nn.Linear(16, 16, bias=False)
        from torcharena import snapshot, why_alive
        print([(it.holder, it.kind, it.total_bytes, it.born) for it in snapshot().groups[:2]])
        first = rows[0]
        print(why_alive(first))
    """
    groups = [("rows[2]", "live", 3072, None), ("model.weight", "state", 1024, None)]
    assert succeeds(program(source)) == f"{groups}\n['rows[0]']\n"


def test_a_snapshot_has_every_device_counts_storage_once_and_keeps_nothing_alive(device):
    mine = types.SimpleNamespace(ghost=torch.ones(MIB, device="meta"))
    with arena():
        mine.rows = list(keep(torch.ones(4, MIB // 4, device=device)))
    mine.sparse, mine.array = torch.eye(4).to_sparse(), torch.ones(MIB // 4)[:1].numpy()
    report = snapshot()
    groups = {it.holder: it for it in report.groups}
    rows, name = groups["mine.rows[3]"], str(mine.rows[0].device)
    assert (rows.count, rows.total_bytes, rows.device) == (4, 4 * MIB, name)
    assert rows.born.source.startswith("mine.rows = ")
    assert (groups["mine.ghost"].device, groups["mine.ghost"].born) == ("meta", None)
    assert groups["mine.array"].pinned_bytes == MIB and "mine.sparse" in groups
    assert isinstance(report, Report) and not report.leaks and "no leaks" not in str(report)
    assert " on meta" in str(report) and "mine.rows[3]" in report._repr_html_()
    assert {name, "meta"} <= json.loads(report.to_json())["summary"]["devices"].keys()

    weak, storage = weakref.ref(mine.rows[0]), weakref.ref(mine.rows[0].untyped_storage())
    del mine.rows
    assert weak() is None and storage() is None


def test_a_difference_has_what_was_added_and_not_what_was_moved_or_replaced(device):
    def block(mebibytes=1):
        return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)

    mine = types.SimpleNamespace(log=[block()], same=block(), old=block(), longer=block())
    mine.gone, mine.resized, mine.weight = block(), block(), torch.ones(1, device=device)
    earlier = snapshot()
    mine.log += [block(), block()]
    mine.same, mine.moved, mine.longer = block(), mine.old, block(4)
    del mine.old, mine.gone
    mine.resized.resize_(6 * MIB)
    mine.loss = (mine.weight.requires_grad_() * block(7)).sum()
    later = snapshot()

    added = later - earlier
    expected = {"mine.log[2]": 2, "mine.longer": 3, "mine.resized": 5, "mine.loss": 7}
    assert {holder: size >> 20 for holder, size in sizes(added, "mine").items()} == expected
    assert {it.holder: it.count for it in added.groups}["mine.log[2]"] == 2
    assert "added" in str(added) and not (later - later).groups
    assert sizes(earlier - later, "mine") == {"mine.gone": MIB}

    for other in (3, added):
        with pytest.raises(TypeError, match="unsupported operand"):
            later - other
    for twin in (pickle.loads(pickle.dumps(later)), copy.deepcopy(later)):
        assert twin.groups == later.groups
        with pytest.raises(TypeError, match="pickled or copied"):
            twin - earlier


def test_why_alive_lists_every_holder_shortest_first_but_not_the_callers_name(device):
    tensor = torch.ones(2, device=device)
    trainer = types.SimpleNamespace(history=[None] * 17 + [tensor], best={"loss": [tensor]})
    alias, view = {"log": trainer.history}, tensor[:1]
    weight = torch.ones(2, device=device, requires_grad=True)
    loss = (weight * tensor).sum()
    paths = why_alive(tensor)
    assert paths[0] == "view._base" and paths.index("trainer.history[17]") < len(paths) - 1
    assert set(paths[1:]) == {
        "trainer.history[17]",
        "alias['log'][17]",
        "trainer.best['loss'][0]",
        "loss.grad_fn.<saved by MulBackward0>",
    }
    del trainer, alias, view, loss
    assert why_alive(tensor) == []


@isolated
def test_why_alive_finds_a_module_behind_callbacks_caches_threads_and_generators():
    def make_holders(model):
        def suspended(held):
            yield

        def wait(argument):
            started.set(), done.wait()

        atexit.register(model.eval)
        cached = functools.lru_cache(lambda key: model)
        threading.Thread(target=functools.partial(wait, [model])).start()
        return cached, cached(1) and suspended(model), collections.deque([model])

    started, done = threading.Event(), threading.Event()
    model = nn.Linear(2, 2)
    holders = make_holders(model)
    started.wait()
    paths = why_alive(model)
    done.set()
    for path in [
        "<atexit callback>.func.__self__",
        "holders[0].<lru_cache>",
        "holders[1].gi_frame.f_locals['held']",
        "holders[2][0]",
        "argument[0]",
    ]:
        assert path in paths, paths


def test_why_alive_lists_the_callers_other_names_and_native_holders():
    tensor, future = torch.ones(1), torch.futures.Future()
    best = tensor
    assert why_alive(tensor) == ["best"] and why_alive(obj=best) == ["tensor"]
    assert (lambda tensor: why_alive(tensor))(best) in (["best", "tensor"], ["tensor", "best"])
    del best
    future.set_result(tensor)
    assert why_alive(tensor) == ["<native code>"]


def test_a_difference_lists_the_tensors_whose_bytes_it_cannot_tell():
    mine, table = [torch.eye(2).to_sparse()], nn.Embedding(4, 4, sparse=True)
    earlier = snapshot()
    mine += [torch.eye(2).to_sparse(), torch.eye(2).to_sparse()]
    table(torch.arange(2)).sum().backward()
    added = snapshot() - earlier
    unmeasured = {it.holder: it.count for it in added.groups if it.is_lower_bound}
    assert unmeasured == {"mine[2]": 2, "table.weight": 1} and "cannot be told" in str(added)


def test_why_alive_says_when_only_garbage_holds_it():
    tensor = torch.ones(1)
    gc.disable()
    try:
        cycle = [tensor]
        cycle.append(cycle)
        del cycle
        assert why_alive(tensor) == ["<garbage cycle>[0]"]
    finally:
        gc.enable()


@pytest.mark.parametrize("thing", [3, [torch.ones(1)], nn.Linear])
def test_why_alive_takes_only_a_tensor_or_a_module(thing):
    with pytest.raises(TypeError, match="a tensor or a module"):
        why_alive(thing)


def test_a_real_tensor_that_is_stored_on_a_fake_one_is_a_leak():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(1)
    with pytest.raises(LeakError, match=r"fake\.note"), leak_check():
        fake.note = torch.ones(1000)
