"""`leak_check()`, and the forms of a report."""

import html.parser
import json
import pickle

import pytest
import torch
from torch import nn

from support import MIB, mebibytes, place
from torcharena import LeakError, Resource, arena, keep, leak_check


def report_of(body, **options):
    stored = []
    with pytest.raises(LeakError) as caught, leak_check(**options):
        body(stored)
    assert str(caught.value) == str(caught.value.report)
    return caught.value.report


def test_locals_cycles_kept_tensors_and_training_state_pass():
    model, results = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4)), []
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    with leak_check() as block:
        loss = model(torch.ones(2, 3)).sum()
        scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
        results.append(keep(torch.ones(9)[:1]))
        model.last_input, cycle = torch.ones(1), [torch.ones(1)]
        cycle.append(cycle)
        del cycle
    assert block.stats.live_bytes > 0


def test_groups_are_largest_first_with_direct_bytes_apart_from_pinned():
    def leak(stored):
        stored.extend(torch.ones(10) for _ in range(3))
        with arena("inner"):
            stored.append({"row": torch.ones(MIB // 4)[:2]})

    report = report_of(leak)
    figures = [(it.count, it.direct_bytes, it.pinned_bytes, it.holder) for it in report.groups]
    assert figures == [(1, 8, MIB - 8, "stored[3]['row']"), (3, 120, 0, "stored[2]")]
    assert str(report).endswith(
        "Summary: 1.0 MiB in 4 objects leaked, of which 1024.0 KiB is pinned."
    )

    document = json.loads(report.to_json())
    assert document["version"] == 1 and document["summary"]["direct_bytes"] == 128
    assert document["groups"][0]["pinned_by"] == "view"
    assert place(leak, "row").endswith(f":{document['groups'][0]['born']['line']}")
    outer, inner = document["arenas"]
    assert (inner["name"], inner["parent"], inner["escaped"]) == ("inner", outer["line"], 2)
    assert document["timeline"][-1]["bytes"] == MIB + 120
    assert pickle.loads(pickle.dumps(LeakError(report))).report == report


def test_every_way_of_surviving_is_found():
    model, total, weight = nn.Identity(), torch.zeros(()), mebibytes(1).requires_grad_()
    model.history, handles = [], []
    with pytest.raises(LeakError) as caught, leak_check() as block:
        model.history.append(torch.ones(1))
        total += weight.exp().sum()
        handles.append(Resource(1, id, nbytes=77))
        escaped = block.escape(torch.ones(2))
    found = {group.holder: group.total_bytes for group in caught.value.report.leaks}
    assert found == {"total": MIB, "handles[0]": 77, "escaped": 8, "model.history[0]": 4}
    handles[0].close()


def test_the_blocks_own_exception_wins():
    stored = []
    with pytest.raises(KeyError), leak_check():
        stored.append(torch.ones(1))
        raise KeyError


def test_full_stacks_on_request():
    def inner(stored):
        stored.append(torch.ones(1))

    def outer(stored):
        inner(stored)

    assert report_of(outer).groups[0].stack == ()
    report = report_of(outer, stacks=True)
    assert [line.function for line in report.groups[0].stack[:3]] == ["inner", "outer", "report_of"]
    assert place(outer, "inner(") in str(report)


def test_suppressions_match_files_and_holders():
    def leak(stored):
        stored.append({"cache": torch.ones(1), "other": mebibytes(1)})

    for pattern, left in [("['cache']", "other"), ("python/sup*.py", "cache")]:
        report = report_of(leak, suppress=[pattern])
        assert [left in group.holder for group in report.groups] == [
            True
        ] and report.suppressed == 1
    stored = []
    with leak_check(suppress="stored[*]"):
        leak(stored)
    with pytest.raises(ValueError, match="suppress"):
        leak_check(suppress=[""])
    with pytest.raises(TypeError, match="suppress"):
        leak_check(suppress=3)


def test_suppressions_match_whole_function_names_and_say_how_much_they_hid():
    def warm_cache(stored):
        stored.append(mebibytes(1))

    def leak(stored):
        warm_cache(stored)
        stored.append({"other": torch.ones(1)})

    assert report_of(leak, stacks=True, suppress=["warm"]).suppressed == 0
    for pattern in "warm_cache", "warm_*":
        report = report_of(leak, stacks=True, suppress=[pattern])
        assert "1 group suppressed (1.0 MiB in 1 object)" in str(report)
        assert json.loads(report.to_json())["summary"]["suppressed_bytes"] == MIB


def test_reporting_runs_none_of_the_users_code():
    ran = []

    def trap(*arguments, **keywords):
        ran.append(arguments[1:])
        raise AssertionError

    names = ["__repr__", "__str__", "__iter__", "__len__", "__getitem__", "__getattribute__"]
    traps = {**dict.fromkeys(names, trap), "__class__": property(trap), "items": trap}
    Plain, Items, Table = (type("Trap", (base,), traps) for base in (object, list, dict))
    overrides = {"__torch_function__": classmethod(trap), "grad_fn": property(trap)}
    Tensor, weight = type("Trap", (torch.Tensor,), overrides), torch.ones(1, requires_grad=True)

    def leak(stored):
        with torch.autograd.graph.saved_tensors_hooks(lambda it: [it.detach()], trap):
            result = weight.exp()
        stored.append(Plain())
        stored[0].field = Items([Table({Plain(): result.as_subclass(Tensor)})])

    assert report_of(leak).groups[0].holder == "stored[0].field[0][...]" and not ran


def test_a_long_chain_of_holders_makes_few_groups():
    def leak(stored):
        link = None
        for _ in range(5000):
            link = (torch.ones(1), link)
        stored.append(link)

    report = report_of(leak)
    assert len(report.groups) < 20 and sum(group.count for group in report.groups) == 5000


def test_names_and_source_lines_stay_text():
    class Page(html.parser.HTMLParser):
        tags, text = frozenset(), ""

        def handle_starttag(self, tag, attributes):
            self.tags |= {tag, *(name for name, _ in attributes)}

        def handle_data(self, data):
            self.text += data

    def leak(stored):
        with arena("<script>alert(1)</script>\x1b[2J"):
            stored.append({"<img src=x onerror=y>": torch.ones(1)})  # </td><iframe>

    report, page = report_of(leak, stacks=True), Page()
    page.feed(report.to_html())
    assert {"svg", "table"} <= page.tags and not {
        "script",
        "img",
        "iframe",
        "src",
        "href",
    } & page.tags
    for text in ("<script>alert(1)</script>", "['<img src=x onerror=y>']", "# </td><iframe>"):
        assert text in page.text


STORAGES = {
    "made directly": lambda: torch.UntypedStorage(4000),
    "of a tensor that is gone": lambda: torch.ones(1000).untyped_storage(),
    "typed": lambda: torch.TypedStorage(1000, dtype=torch.float32, _internal=True),
}


@pytest.mark.parametrize("make", STORAGES.values(), ids=STORAGES)
def test_a_bare_storage_fails_a_leak_check_unless_it_is_kept_or_older(make):
    cache, older = [], torch.ones(1000)
    with pytest.raises(LeakError) as caught, leak_check():
        cache.append(make())
    [leak] = caught.value.report.leaks
    assert leak.holder.startswith("cache[0]") and leak.direct_bytes == 4000
    with leak_check():
        cache += [keep(make()), older.untyped_storage(), keep(torch.ones(9)).untyped_storage()]
