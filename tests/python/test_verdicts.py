"""What `torcharena run` calls a leak. `tests/cuda/test_leaks.py` repeats these on a GPU."""

import ctypes
import random
import re

import pytest
import test_leak_watch
import torch
from loops import THRESHOLD, run, run_steps, size

import leaks
from support import MIB
from torcharena._report import unseen
from torcharena._report.remedies import REMEDIES


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.parametrize(
    ("step", "holder", "cause"),
    [
        (leaks.writes_into_a_slot, "state.items[0]", "graph in place"),
        (leaks.deep_copies_a_view, "state.items[29]", "view"),
        (leaks.adds_adapters, "state.items[0].user29.weight", "state"),
        (leaks.cycles_over_batches, "state.items[0].<itertools.cycle>[29]", "cycle"),
        (leaks.registers_at_exit, "<atexit callback>.func.__self__.seen", "atexit"),
        (leaks.creates_gradient_graphs, None, "grad graph"),
    ],
)
def test_a_leak_has_its_exact_size_holder_and_remedy(step, holder, cause, device):
    ran = run_steps(step, 30, device)
    [leak] = ran.of_kind("leak")
    assert (ran.code, size(leak) // MIB, leak["is_lower_bound"]) == (23, 120, False)
    assert (leak["holder"], leak["remedy"]) == (holder, REMEDIES[cause])
    assert leak["device"].startswith(device)
    assert ran.document["summary"]["resident_growth_bytes"] is None


def test_graphs_that_hold_only_their_nodes_are_a_leak(device):
    [leak] = run_steps(leaks.logs_after_backward, 12, device).of_kind("leak")
    assert (leak["graph_nodes"], leak["remedy"]) == (12 * 2000 + 1, REMEDIES["graph"])


def test_a_list_of_bytes_that_keeps_growing_is_a_leak(device):
    ran = run_steps(leaks.copies_out_of_torch, 50, device)
    [leak] = ran.of_kind("leak")
    assert (leak["holder"], leak["members"], size(leak) // MIB) == ("state.items", "objects", 200)
    assert ran.code == 23 and ran.document["summary"]["resident_growth_bytes"] is None


def mallocs(state):
    torch.ones(1)
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(4 * MIB), 1, 4 * MIB)


def test_growth_that_no_object_holds_is_reported_and_fails_nothing():
    ran = run_steps(mallocs, 50)
    assert ran.code == 0 and 160 < ran.document["summary"]["resident_growth_bytes"] / MIB < 220


def test_trainers_that_atexit_keeps_are_a_leak_with_their_weights(device):
    ran = run(f"""
        import atexit, torch
        def trial():
            model = torch.nn.Linear(1024, 512, bias=False, device={device!r})
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            atexit.register(optimizer.zero_grad)
            model(torch.ones(1024, device={device!r})).sum().backward()
            optimizer.step()
        for _ in range(20):
            trial()
    """)
    assert sum(map(size, ran.of_kind("leak"))) == 20 * 6 * MIB
    assert all(it["holder"].startswith("<atexit callback>") for it in ran.of_kind("leak"))


@pytest.mark.parametrize("ending", ["return", "sys.exit()", "raise KeyError"])
def test_the_variables_of_main_keep_their_names_and_kinds_however_it_ends(ending, device):
    ran = run(f"""
        import sys, torch
        def main():
            model = torch.nn.Linear(1024, 1024, bias=False, device={device!r})
            optimizer, checkpoints = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
            for epoch in range(7):
                for step in range(3):
                    model(model.weight[0].detach()).sum().backward()
                    optimizer.step(), optimizer.zero_grad()
                checkpoints.append(torch.empty(4 << 20, device={device!r}))
            {ending}
        main()
    """)
    [leak] = ran.of_kind("leak")
    assert (leak["holder"], size(leak)) == ("checkpoints[6]", 7 * 16 * MIB)
    assert leak["remedy"] == REMEDIES["drop or keep"] and not leak["is_lower_bound"]
    assert sum(map(size, ran.of_kind("state"))) == 8 * MIB


_TRAINING = """
    import functools, torch
    from torch import nn
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    optimizer, data, held = torch.optim.SGD(model.parameters(), 1e-4), torch.ones(1024, 256), []
    history = functools.lru_cache(maxsize=8)(lambda key: [])
    def step():
        model(data[:2]).sum().backward(); optimizer.step(); optimizer.zero_grad(); return data * 2
    for n in range(150):
        {}
"""


@pytest.mark.parametrize(
    ("body", "mebibytes", "holder"),
    [
        ("held.append(step()) if n >= 100 else step()", 50, "held[49]"),
        ("held.append(torch.futures.Future()); held[-1].set_result(step())", 150, None),
        ("history(n % 2).append(step())", 150, "history.<lru_cache>[74]"),
        ("history(n % 5).append(step())", 150, "history.<lru_cache>[29]"),
        ("held.append(step().untyped_storage())", 150, unseen.HOLDER),
    ],
)
def test_a_leak_is_found_though_late_or_behind_what_hides_it(body, mebibytes, holder):
    [leak] = run(_TRAINING.format(body)).of_kind("leak")
    assert (size(leak) // MIB, leak["holder"]) == (mebibytes, holder)
    assert leak["count"] == pytest.approx(mebibytes, rel=0.05)
    assert "data * 2" in leak["born"]["source"]


@pytest.mark.parametrize(
    "body",
    [
        "cycle = [step()]; cycle.append(cycle)",
        "y = step(); n < 40 and held.append(y.untyped_storage())",
    ],
)
def test_garbage_and_storages_that_stopped_growing_are_no_leak(body):
    assert run(_TRAINING.format(body)).code == 0


def refreshes_ever_more_probes(state):
    state.items.append(None)
    for index in range(state.number + 1):
        state.items[index] = state.block(2)


def test_a_group_whose_members_are_all_replaced_is_a_leak_if_they_get_more():
    [leak] = run_steps(refreshes_ever_more_probes, 60).of_kind("leak")
    assert size(leak) == 120 * MIB


def stores_sparse_tensors(state):
    state.items.append(torch.ones(MIB // 12, device=state.device).to_sparse())


def test_sparse_tensors_that_go_with_main_have_their_holder_and_bytes():
    [leak] = run_steps(stores_sparse_tensors, 60).of_kind("leak")
    assert (leak["holder"], round(size(leak) / MIB)) == ("state.items[59]", 60)


def test_the_history_of_lbfgs_has_a_bound():
    ran = run("""
        import torch
        x, scale = torch.ones(1 << 17, requires_grad=True), torch.logspace(0, 3, 1 << 17)
        optimizer = torch.optim.LBFGS([x], 0.1, 1, tolerance_change=0, tolerance_grad=0)
        def closure():
            optimizer.zero_grad()
            (loss := (scale * x * x).sum()).backward()
            return loss
        for _ in range(45):
            optimizer.step(closure)
    """)
    assert ran.code == 0 and sum(map(size, ran.of_kind("state"))) > THRESHOLD


def overwrites_a_full_buffer(state):
    transition = state.block(1), state.number
    state.items[state.number % 40 : state.number % 40 + 1] = [transition]


def loads_its_data_first(state):
    state.items.append(state.block(1)) if state.number < 40 else state.block(1)


def empties_its_list_each_epoch(state):
    state.items = [*state.items, state.block(1)] if state.number % 40 else []


def trains_deep_layers(state):
    x = state.block().requires_grad_()
    for _ in range(16):
        x = x.relu()
    x.sum().backward()


@pytest.mark.parametrize(
    ("step", "passes"),
    [
        (overwrites_a_full_buffer, 160),
        (loads_its_data_first, 160),
        (empties_its_list_each_epoch, 160),
        (trains_deep_layers, 1),
        (trains_deep_layers, 3),
        (test_leak_watch.lengthens_a_kv_cache, 24),
        (test_leak_watch.fills_the_slots_of_a_kv_cache, 24),
        (test_leak_watch.fills_a_ring, 24),
        (test_leak_watch.fills_an_lru_cache, 24),
        (test_leak_watch.builds_a_model, 24),
    ],
)
def test_growth_that_stopped_or_has_a_bound_is_no_leak(step, passes, device):
    ran = run_steps(step, passes, device)
    assert ran.code == 0, ran.of_kind("leak")
    assert sum(row["bytes"] for row in ran.document["peak"]) > THRESHOLD
    assert ran.document["summary"]["resident_growth_bytes"] is None


def test_a_report_has_every_field_of_version_1_with_its_meaning():
    document = run("""\
        import torch
        losses, rows = [], []
        model = torch.nn.Linear(8, 256)
        for _ in range(20):
            pass
            hidden = model(torch.ones(256, 8))
            rows.append(hidden.detach()[0])
            losses.append(hidden.tanh().mean())
    """).document
    assert document["version"] == 1 and document["rank"] is None
    summary = {"count": 40, "direct_bytes": 19536, "pinned_bytes": 10359808, "suppressed_groups": 0}
    assert summary.items() <= document["summary"].items()
    names = ["kind", "holder", "count", "direct_bytes", "pinned_count", "pinned_bytes", "pinned_by"]
    assert [[group[name] for name in names] for group in document["groups"]] == [
        ["leak", "losses[19]", 20, 80, 39, 5398528, "graph"],
        ["leak", "rows[19]", 20, 19456, 19, 4961280, "view"],
        ["live", "hidden", 1, 262144, 1, 8192, "graph"],
        ["state", "model.bias", 2, 9216, 0, 0, None],
    ]
    first, [row] = document["groups"][0], document["arenas"]
    assert first["born"]["line"] == 8 and first["born"]["function"] == "<module>"
    assert first["pinned_born"]["source"] == "hidden = model(torch.ones(256, 8))"
    assert (first["bytes_per_pass"], first["stack"]) == (None, []) and first["remedy"]
    assert (row["name"], row["parent"], row["passes"], row["born"]) == ("program", None, 1, 124)
    assert (row["released"], row["kept"], row["escaped"], row["peak_bytes"]) == (0, 0, 0, 10658908)
    assert document["timeline"][0] == {"seconds": 0, "bytes": 0}
    assert document["timeline"][-1]["bytes"] == 10658896


def test_a_checkpoints_load_and_a_refused_optimizer_step_are_no_leaks(tmp_path):
    source = f"""
        import torch
        model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(12)])
        torch.save(model.state_dict(), {str(tmp_path / "weights.pt")!r})
        model.load_state_dict(torch.load({str(tmp_path / "weights.pt")!r}))
        if {{}}:
            model(torch.ones(1024)).sum().backward()
            torch.optim.Adam(model.parameters()).step()
    """
    assert run(source.format(False)).code == 0
    refused = run(source.format(True), "--limit=194MiB")
    assert refused.code == 1 and not refused.of_kind("leak")
    assert sum(map(size, refused.of_kind("state"))) // MIB == 192


@pytest.mark.parametrize("sample", ["torch.ones(1 << 12)", "numpy.ones(1 << 12, 'float32')"])
def test_a_data_set_that_is_whole_before_a_short_training_is_no_leak(sample):
    ran = run(f"""
        import numpy, torch
        data, model = [{sample} for _ in range(8000)], torch.nn.Linear(1 << 12, 1)
        for batch in torch.utils.data.DataLoader(data[:512], batch_size=256):
            model(batch).sum().backward()
    """)
    assert ran.code == 0 and sum(map(size, ran.of_kind("live"))) > THRESHOLD


def test_what_fills_its_slots_until_a_refusal_is_said_to_be_growing():
    source = """
        import torch
        frames = [None] * 1000
        for n in range(1000):
            frames[n] = torch.ones(1 << 18)
    """
    [group] = run(source, "--limit=64MiB").document["groups"]
    assert (group["kind"], group["is_filling"], size(group)) == ("live", True, 64 * MIB)


def test_a_small_list_takes_no_share_of_a_leak_that_goes_with_its_function():
    ran = run("""
        import numpy, torch
        def main():
            newest, held = [], []
            for _ in range(60):
                held.append(numpy.ones(1 << 17))
                newest[:] = held[-1], torch.ones(1)
        main()
    """)
    assert [(it["holder"], size(it) // MIB) for it in ran.of_kind("leak")] == [("held", 60)]


# Statements for the loop of a random program, as their tokens.
_STATEMENTS = [
    "held . append ( torch . ones ( 1 << 18 ) )",
    "held . append ( model ( torch . ones ( 512 , 512 ) ) . sum ( ) )",
    "held . append ( torch . ones ( 1 << 18 ) [ : 4 ] )",
    "held . append ( numpy . ones ( 1 << 17 ) )",
    "ring . append ( torch . ones ( 1 << 18 ) )",
    "rows = torch . cat ( [ rows , torch . ones ( 256 , 1024 ) ] )",
    "grads = [ it . grad for it in model . parameters ( ) ]",
    "shared = [ held [ -1 : ] , rows [ : 9 ] , rows . numpy ( ) ]",
]
_PROGRAM = """
import collections, numpy, torch, torcharena
def {function}():
    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.Adam(model.parameters())
    held, ring, rows = [], collections.deque(maxlen=50), torch.ones(0, 1024)
    for _ in range(60):
        model(torch.ones(4, 512)).sum().backward(), optimizer.step()
        {body}
    arrays = sum(it.nbytes + 400 for it in held if type(it) is numpy.ndarray)
    print(torcharena.stats().live_bytes + arrays)
    return {result}
result = {function}()
"""


@pytest.mark.parametrize("seed", range(3))
def test_no_byte_is_in_two_groups_and_names_and_layout_change_no_verdict(seed):
    choices = random.Random(seed)
    statements = choices.sample(_STATEMENTS[:3], 1) + choices.sample(_STATEMENTS[3:], 3)
    result = choices.choice(["None", "tuple(held), optimizer", "locals()"])

    def wrapped(statement):
        return re.sub(r"[(\[,] ", lambda it: it[0] + choices.choice(["", "\n"]), statement)

    verdicts = []
    for function, layout in ("train", str), (choices.choice(["forward", "backward"]), wrapped):
        body = "\n        ".join(map(layout, statements))
        ran = run(_PROGRAM.format(function=function, body=body, result=result))
        assert sum(map(size, ran.document["groups"])) <= int(ran.output)
        verdicts.append(sorted((size(it) // MIB, it["remedy"]) for it in ran.of_kind("leak")))
    assert verdicts[0] == verdicts[1] != []
