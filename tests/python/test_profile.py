"""`arena(profile=True)`: the peak by line, module and role."""

import gc
import json
import weakref
from collections import Counter

import pytest
import torch
from profiles import Net, line_of, peak_of, roles, sums
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import MIB, isolated, mebibytes, place, same_bits
from torcharena import ArenaError, arena, keep, unscoped


def test_the_peak_has_what_was_alive_then_and_nothing_from_before_or_after():
    with arena(profile=True) as block:
        early = torch.ones(MIB)
        del early
        first = torch.ones(MIB // 2)
        second = [torch.ones(MIB // 2) for _ in range(2)]
        del first, second
        late = torch.ones(MIB // 4)
        during = peak_of(block)
    this = test_the_peak_has_what_was_alive_then_and_nothing_from_before_or_after
    assert [(line_of(it), it.bytes, it.count, it.device, it.module, it.role) for it in during] == [
        (place(this, "second = "), 4 * MIB, 2, "cpu", None, "other"),
        (place(this, "first = "), 2 * MIB, 1, "cpu", None, "other"),
    ]
    assert peak_of(block) == during


def test_a_training_step_is_told_apart_by_role_and_module_after_all_of_it_has_died():
    def train():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for rows in (1, 2048):
            model(torch.ones(rows, 1024)).sum().backward()
            optimizer.step()

    with arena(profile=True) as block:
        train()
        gc.collect()
    rows = peak_of(block)
    by_module = sums(rows, lambda row: (row.module, row.role))
    for layer in ("layers.0", "layers.1"):
        assert by_module[f"{layer}.0", "parameter"] == 4 * MIB
        assert by_module[f"{layer}.0", "optimizer"] == 4 * MIB
        assert by_module[f"{layer}.0", "gradient"] >= 4 * MIB
    assert by_module["layers.0.1", "activation"] == by_module[None, "activation"] == 8 * MIB
    assert roles(rows)["other"] < 100
    lines = {row.role: line_of(row) for row in reversed(rows)}
    assert lines["gradient"] == place(train, "backward")
    assert lines["optimizer"] == place(train, "optimizer.step")


@pytest.mark.parametrize("ending", ["dropped", "local", "kept", "retained"])
def test_what_autograd_saved_is_an_activation_however_its_graph_ends(ending):
    weight = torch.ones(MIB // 4, requires_grad=True)
    with arena(profile=True) as block:
        unsaved = weight * 2
        saved = (weight * 3).sin()
        output = saved.exp()
        ballast = mebibytes(16)
        del ballast
        if ending == "dropped":
            del saved, output
        elif ending == "kept":
            keep(output)
        elif ending == "retained":
            output.sum().backward(retain_graph=True)
    # `sin` saves its input and `exp` its output, so nothing saves the tensor between them.
    found = {role: size // MIB for role, size in roles(peak_of(block)).items()}
    assert found == {"activation": 2, "other": 18}


def test_custom_functions_packed_tensors_and_recomputation_are_activations_too():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x * 2)
            return x.sum()

    weight, model = torch.ones(MIB // 4, requires_grad=True), Net().requires_grad_(False)
    with arena(profile=True) as custom:
        loss = Square.apply(weight)
    assert roles(peak_of(custom))["activation"] == MIB
    with arena(profile=True) as packed:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.clone()], lambda it: it[0]):
            loss = weight.exp().sum()
        mebibytes(16)
        loss.backward()
    assert roles(peak_of(packed))["activation"] == MIB
    with arena(profile=True) as again:
        checkpoint(model, weight.view(256, 1024), use_reentrant=False).sum().backward()
    assert sums(peak_of(again), lambda it: (it.module, it.role))["layers.0.1", "activation"] == MIB


def test_a_data_set_and_buffers_do_not_become_activations_by_being_saved():
    with arena(profile=True) as block:
        data, model = torch.ones(1024, 256), nn.BatchNorm1d(256)
        loss = model(data[:2]).sum()
        loss.backward()
    assert roles(peak_of(block))["other"] >= MIB + 2 * 1024
    assert roles(peak_of(block))["parameter"] == 2 * 1024


def test_memory_from_before_the_block_is_beside_the_peak_and_in_the_json():
    def before():
        with arena(profile=True) as block:
            mebibytes(1)
        return json.loads(block.report().to_json()), str(block.report())

    def by_role(document):
        return sum((Counter({it["role"]: it["bytes"]}) for it in document["before"]), Counter())

    gc.collect()
    others = by_role(before()[0])
    model, batch = Net(), torch.ones(256, 1024)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(batch).sum().backward(), optimizer.step()
    document, text = before()
    state = dict.fromkeys(["parameter", "gradient", "optimizer"], 8 * MIB)
    assert by_role(document) - others == state | {"other": MIB}
    [row] = document["peak"]
    assert row.keys() == {"device", "bytes", "count", "born", "module", "role"} | {
        "library_line",
        "process",
        "is_mapped",
    }
    assert row["bytes"] == MIB and row["born"]["function"] == "mebibytes"
    assert "Peak on cpu: 1.0 MiB" in text and "From before the block, on cpu" in text


def test_modules_that_come_and_go_never_lend_each_other_their_names():
    class Inline(nn.Module):
        def forward(self, x):
            return nn.ReLU()(x)

    x = mebibytes(1)
    with arena(profile=True) as block:
        outputs = []
        for number in range(20):
            model = nn.Sequential()
            model.add_module(f"n{number}", Inline() if number % 2 else nn.Tanh())
            outputs.append(model(x))
    assert sums(peak_of(block), lambda row: row.module) == {f"n{n}": MIB for n in range(20)}


def test_code_that_comes_and_goes_never_lends_its_lines_and_odd_names_survive():
    names = [f"<cell {number} é中😀>"[: 9 + number % 4] for number in range(10, 40)]
    with arena(profile=True) as block:
        outputs = []
        for number, name in enumerate(names):
            exec(compile("\n" * number + "outputs.append(torch.ones(9))", name, "exec"))
    found = {(row.born.file, row.born.number) for row in peak_of(block)}
    assert found == {(name, number + 1) for number, name in enumerate(names)}


def test_nested_profiles_and_limits_each_have_their_own_peak():
    with arena(profile=True) as outer:
        held = mebibytes(1)
        with arena(limit="1GiB"), arena(profile=True) as inner:
            mebibytes(2)
            with unscoped():
                mebibytes(9)
        keep(held), mebibytes(2)
    assert [sum(it.bytes for it in peak_of(block)) for block in (inner, outer)] == [
        2 * MIB,
        3 * MIB,
    ]


def test_report_needs_a_profile_and_says_so():
    with arena(limit="1GiB") as block, pytest.raises(ArenaError, match="profile=True"):
        block.report()
    with pytest.raises(ArenaError, match="entered"):
        arena(profile=True).report()
    with pytest.raises(TypeError, match="profile must be True or False"):
        arena(profile="yes")


def test_a_profile_changes_no_bit_and_keeps_nothing_alive():
    def train(block):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(16, 2, 32)
        optimizer = torch.optim.Adam(model.parameters())
        with block:
            for _ in range(3):
                model(torch.randn(4, 2, 16)).square().mean().backward()
                optimizer.step()
        return [it.detach() for it in model.parameters()], weakref.ref(model)

    block = arena(profile=True)
    (plain, _), (profiled, model) = train(unscoped()), train(block)
    gc.collect()
    assert same_bits(plain, profiled) and model() is None and block.stats.live_bytes == 0
    assert {"linear1", "self_attn"} <= {row.module for row in peak_of(block)}


@isolated
def test_a_compiled_model_is_profiled_as_it_compiles_and_never_compiles_again():
    def step():
        loss = compiled(batch).sum()
        mebibytes(16)
        loss.backward()
        gradients = [weight.grad for weight in model.parameters()]
        model.zero_grad()
        return gradients

    model, batch = Net(), torch.ones(256, 1024)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with arena(profile=True) as first:
        found = first.escape(step())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert same_bits(found, step())
        with arena(profile=True) as later:
            step()
    for block in (first, later):
        rows = peak_of(block)
        saved = [it for it in rows if it.role == "activation"]
        assert sums(saved, line_of) == {place(Net.forward, "def forward"): 2 * MIB}
        assert {"layers.0.0", "layers.1.0"} <= {
            it.module for it in block.report()._profiles[0].before
        }


def resnet18():
    return pytest.importorskip("timm").create_model("resnet18"), torch.ones(4, 3, 64, 64), "layer2"


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    return model, torch.ones(8, 64, 64), "layers.0"


@pytest.mark.parametrize("make", [resnet18, transformer])
@pytest.mark.parametrize("moment", ["after forward", "in backward"])
def test_totals_by_role_are_those_of_torchs_tracker(make, moment):
    """The tracker misses what operators use inside, so ballast gives both the same peak moment."""

    def weigh_down(*_):
        torch.empty(ballast, dtype=torch.uint8)

    def step():
        loss = model(batch).square().mean()
        if moment == "after forward":
            weigh_down()
        loss.backward()
        optimizer.step(), optimizer.zero_grad()

    def hook(module, arguments, output):
        if moment == "in backward":
            output.register_hook(weigh_down)

    def state_before(block):
        return roles(block.report()._profiles[0].before)

    tracker = pytest.importorskip("torch.distributed._tools.mem_tracker").MemTracker()
    gc.collect()
    with arena(profile=True) as empty:
        pass
    (model, batch, middle), ballast = make(), 256 * MIB
    optimizer = torch.optim.Adam(model.parameters())
    model.get_submodule(middle).register_forward_hook(hook)
    step()
    tracker.track_external(model, optimizer, batch)
    with tracker:
        step()
    with arena(profile=True) as block:
        step()
    ours = roles(peak_of(block)) + (state_before(block) - state_before(empty))
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]
    theirs = {getattr(kind, "name", kind): size for kind, size in peak.items()}
    theirs["ACT" if moment == "after forward" else "TEMP"] -= ballast
    ours["other" if moment == "after forward" else "gradient"] -= ballast
    assert ours["parameter"] == theirs["PARAM"] and ours["optimizer"] == theirs["OPT"]
    assert ours["activation"] == pytest.approx(theirs["ACT"], rel=0.02)
    assert ours["gradient"] == pytest.approx(theirs["GRAD"] + theirs["TEMP"], rel=0.02)


def test_reports_say_what_spilling_moved_and_what_came_back_is_an_activation(tmp_path):
    def step():
        x = weight
        for _ in range(12):
            x = x.exp()
        return x.sum()

    def spilled(block):
        return json.loads(block.report().to_json())["spilled_bytes"]

    weight, steps = torch.zeros(MIB // 4, requires_grad=True), []
    with arena(profile=True) as outer:
        for _ in range(2):
            with arena(limit="6MiB", spill=tmp_path, profile=True) as inner:
                loss = step()
                during = spilled(inner)
                loss.backward()
            steps.append(spilled(inner)["cpu"])
            assert 6 * MIB <= during["cpu"] <= steps[-1] == inner._spilled()["cpu"]
    assert spilled(outer) == {"cpu": sum(steps)}
    moved = f"{sum(steps) / MIB:.1f} MiB"
    assert f"Spilling moved {moved} from cpu to a file" in str(outer.report())
    assert f"spilled to a file</dt><dd>{moved}" in outer.report().to_html()

    with arena(limit="6MiB", spill=tmp_path, profile=True) as forward:
        loss = forward.escape(step())
    with arena(profile=True) as backward:
        loss.backward(retain_graph=True)
    # All of it is back now, and has the role and the line that it left with.
    assert forward.stats.live_bytes >= 12 * MIB and spilled(backward) == {}
    assert roles(peak_of(forward))["activation"] >= 4 * MIB


def test_a_decorated_function_has_the_report_of_its_latest_call():
    step = arena(profile=True)(lambda count: len(mebibytes(count)))
    with pytest.raises(ArenaError, match="once that has run"):
        step.report()
    step(3), step(2)
    assert sum(row.bytes for row in step.report().peak) == 2 * MIB
