"""Each remedy that can be printed is printed for its cause, and applying it stops the growth.

`tests/cuda/test_leaks.py` repeats these on a GPU.
"""

import contextlib
import gc
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from loops import THRESHOLD, State, run_steps, size, watch

import leaks
from support import MIB, isolated, place
from torcharena import LeakWarning, arena, stats
from torcharena._report.remedies import FREE_GRAPHS, REMEDIES


@pytest.fixture
def device():
    return "cpu"


class Case(NamedTuple):
    step: Callable
    # Text in the line of birth, and in the holder.
    line: str | None
    holder: str | None
    cause: str
    # Words of the remedy, one for each thing that it advises.
    cures: list[str]


DETACH = [".detach()", ".item()"]
FLAG = "free_graphs=True"
CASES = [
    Case(leaks.appends, None, "state.items[", "drop or keep", ["Drop", "keep()"]),
    Case(leaks.stores_a_loss, None, "]['loss']", "graph", [*DETACH, FLAG]),
    Case(leaks.sums_losses, "+=", "state.total", "graph in place", DETACH),
    Case(leaks.writes_into_a_slot, "zeros", "state.items[0]", "graph in place", DETACH),
    Case(leaks.chains_a_buffer, "0.5", "state.items[0][0].level", "graph", [*DETACH, FLAG]),
    Case(leaks.stores_a_view, "row =", "state.items[", "view", [".clone()"]),
    Case(leaks.deep_copies_a_view, "append", "state.items[", "view", [".clone()"]),
    Case(leaks.stores_an_attached_view, "row =", "state.items[", "graph and view", [".clone()"]),
    Case(leaks.stores_an_array, "row =", "state.items[", "numpy", [".copy()"]),
    Case(leaks.stores_errors, None, "['activation']", "traceback", ["its text", "clear_frames"]),
    Case(leaks.forgets_hooks, None, ".__self__.seen", "hook", [".remove()"]),
    Case(leaks.registers_at_exit, None, "<atexit callback>.func", "atexit", ["unregister"]),
    Case(leaks.caches_without_bound, None, "<lru_cache>[", "cache", ["maxsize", "cache_clear()"]),
    Case(leaks.cycles_over_batches, None, "<itertools.cycle>[", "cycle", ["the source"]),
    Case(
        leaks.makes_garbage, None, "<garbage cycle>", "garbage", ["Break the cycle", "gc.collect()"]
    ),
    Case(leaks.leaves_gradients, None, "state.items[", "grad", [".grad to None"]),
    Case(
        leaks.creates_gradient_graphs,
        None,
        None,
        "grad graph",
        ["torch.autograd.grad", ".grad to None", FLAG],
    ),
    Case(leaks.lends_to_native_code, None, None, "native", ["let go"]),
    Case(
        leaks.fills_the_autocast_cache,
        "image =",
        "<autocast cache>",
        "autocast",
        ["cache_enabled=False", "torch.clear_autocast_cache()"],
    ),
    Case(leaks.adds_adapters, "skip_init", "state.items[0].user", "state", ["Delete"]),
]
# What these leak cannot be freed afterwards.
FOR_GOOD = (leaks.registers_at_exit, leaks.creates_gradient_graphs, leaks.lends_to_native_code)


@contextlib.contextmanager
def surroundings(step, device):
    if step is leaks.makes_garbage:
        gc.collect()
        gc.disable()
    try:
        with torch.autocast(device, enabled=step is leaks.fills_the_autocast_cache):
            yield
    finally:
        gc.enable()


def test_every_remedy_has_a_test():
    assert {case.cause for case in CASES} | {"drop", "output", "swelling"} == set(REMEDIES)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.step.__name__)
def test_a_leak_is_named_once_and_each_thing_advised_stops_it(case, device):
    if case.step is leaks.stores_an_array and device != "cpu":
        pytest.skip("NumPy has only the CPU's memory")
    (check_alone if case.step in FOR_GOOD else check)(case=case, device=device)


def check(case, device):
    with surroundings(case.step, device):
        [report], levels = watch(case.step, state=State(device))
    [group] = [it for it in report.groups if it.total_bytes > MIB]
    assert group.remedy == REMEDIES[case.cause] + FREE_GRAPHS * (FLAG in case.cures)
    assert case.holder in group.holder if case.holder else group.holder is None
    assert case.line is None or str(group.born).endswith(place(case.step, case.line))
    assert group.device == str(torch.empty(0, device=device).device)
    assert 3.5 * MIB < group.bytes_per_pass < 6.5 * MIB and levels[-1] - levels[5] > THRESHOLD

    for cure in case.cures:
        state = State(device, None if cure == FLAG else cure)
        with surroundings(case.step, device):
            reports, levels = watch(case.step, state=state, free_graphs=cure == FLAG)
        assert cure in group.remedy and not reports
        assert abs(levels[-1] - levels[5]) < MIB // 16 or cure == "keep()", cure


@isolated
def check_alone(case, device):
    check(case, device)


@pytest.mark.parametrize("step", [leaks.sums_losses, leaks.writes_into_a_slot])
def test_a_graph_that_free_graphs_cannot_reach_is_reported_without_that_advice(step, device):
    [report], _ = watch(step, state=State(device), free_graphs=True)
    assert FLAG not in str(report) and "in-place" in str(report)


@pytest.mark.parametrize("is_cured", [False, True])
@isolated
def test_batches_that_are_born_outside_the_arena_are_a_leak_until_dropped(is_cured, device):
    def step(state):
        state.items.append(state.batch)
        state.batch.sum()
        if is_cured:
            state.items.clear()

    batches = (torch.ones(MIB, device=device) for _ in range(40))
    reports, _ = watch(step, 40, State(device), batches)
    found = [(it.holder[:12], it.born, it.remedy) for report in reports for it in report.groups]
    assert found == ([] if is_cured else [("state.items[", None, REMEDIES["drop"])])


@pytest.mark.parametrize("cure", [None, "the part"])
@isolated
def test_one_tensor_that_keeps_growing_is_a_leak_until_only_a_part_is_kept(cure, device):
    ran = run_steps(leaks.concatenates, 24, device, cure)
    found = [(it["holder"], size(it), it["remedy"]) for it in ran.of_kind("leak")]
    assert found == ([] if cure else [("state.logits", 96 * MIB, REMEDIES["swelling"])])
    assert ran.code == (0 if cure else 23)


@isolated
def test_a_notebooks_results_are_named_by_cell_until_a_semicolon_drops_them():
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.display_formatter.format = lambda value: ({}, {})
    shell.user_ns.update(arena=arena, torch=torch)

    def execute(*cells):
        for cell in cells:
            shell.run_cell(cell, store_history=True).raise_error()

    execute("@arena()\ndef predict():\n    return torch.empty(1 << 20)")
    with pytest.warns(LeakWarning) as caught:
        execute(*["predict()"] * 16)
    [group] = caught[0].message.report.groups
    assert group.holder.startswith("Out[") and str(group.born) == "In[1]:3"
    assert group.remedy == REMEDIES["output"]
    before = stats().live_bytes
    execute(*["predict();"] * 16)
    assert stats().live_bytes == before
