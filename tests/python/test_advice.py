"""Each kind of advice is given where it applies, and following it saves what it says."""

import functools
import json
import tempfile
from pathlib import Path

import advised
import pytest
import torch
from outside import measured
from runs import RUN, run

from support import MIB, isolated, place
from torcharena import arena


@pytest.fixture(scope="module")
def report_of(tmp_path_factory):
    weights = tmp_path_factory.mktemp("advice") / "weights.pt"
    torch.save(advised.wide().state_dict(), weights)

    @functools.cache
    def report_of(program, *cure, flags=()):
        with tempfile.NamedTemporaryFile() as file:
            arguments = *RUN, "--json", file.name, *flags, advised.__file__, program.__name__, *cure
            ran = measured(*arguments, WEIGHTS=str(weights))
            assert ran.returncode == 0, ran.stderr
            return json.loads(Path(file.name).read_text()), ran.peak

    yield report_of
    weights.unlink()


def without_libraries(report, peak):
    """The kernel drops idle pages of libraries as it likes, so those differ from run to run."""
    weights = sum(row["bytes"] for row in report["peak"] if row["is_mapped"])
    job = report["job"]
    return peak - (job["reclaimable_bytes"] - job["parts"]["mapped_files"] - weights)


CASES = [
    (advised.evaluates, "no_grad", "torch.no_grad()", False),
    (advised.validates, "no_grad", "torch.no_grad()", False),
    (advised.trains, "checkpointing", "each module in blocks,", False),
    (advised.trains, "smaller_batch", "two halves", True),
    (advised.trains, "lower_precision", "autocast", True),
    (advised.trains_a_flat_stack, "checkpointing", "checkpoint_sequential(modules, 6,", False),
    (advised.serves, "lower_precision", "bfloat16", True),
    (advised.steps_adam, "lighter_optimizer", "Adafactor", True),
    (advised.loads, "loaded_twice", "assign=True", False),
    (advised.loads_a_mapping, "loaded_twice", "assign=True", False),
    (advised.broadcasts, "slices", "16 slices", True),
    (advised.has_many_workers, "fewer_workers", "num_workers", False),
    (advised.reads_a_list, "copy_on_read", "NumPy array", False),
]


@pytest.mark.parametrize(
    ("program", "kind", "words", "changes_results"),
    CASES,
    ids=[f"{case[0].__name__}-{case[1]}" for case in CASES],
)
def test_following_advice_saves_what_it_said(report_of, program, kind, words, changes_results):
    report, peak = report_of(program)
    [advice] = [it for it in report["advice"] if it["kind"] == kind]
    assert words in advice["text"] and advice["changes_results"] == changes_results
    assert advice["line"]["file"] == advised.__file__
    savings = [it["saves_bytes"] for it in report["advice"]]
    assert savings == sorted(savings, reverse=True)
    assert not [group for group in report["groups"] if group["kind"] == "leak"]

    cured, lower_peak = report_of(program, kind)
    saved = without_libraries(report, peak) - without_libraries(cured, lower_peak)
    print(f"{kind}: said {advice['saves_bytes'] >> 20}, saved {saved >> 20} MiB")
    assert saved == pytest.approx(advice["saves_bytes"], rel=0.2)
    if kind not in ("smaller_batch", "fewer_workers", "checkpointing"):  # these can be done again
        assert kind not in [it["kind"] for it in cured["advice"]]


@pytest.mark.parametrize(
    ("program", "kinds"),
    [
        (advised.is_tuned, set()),
        (advised.evaluates, {"no_grad"}),
        (advised.trains, {"checkpointing", "smaller_batch", "lower_precision"}),
        (advised.broadcasts, {"slices"}),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_only_advice_that_applies_is_given(report_of, program, kinds):
    assert {it["kind"] for it in report_of(program)[0]["advice"]} == kinds


@pytest.mark.parametrize("program", [advised.trains, advised.steps_adam], ids=["trains", "adam"])
def test_a_job_runs_under_its_least_memory(report_of, program):
    # Afresh, so that both runs find the same pages of libraries cached.
    report, peak = report_of.__wrapped__(program)
    least = report["job"]["least_memory_bytes"]
    _, paged_peak = report_of(program, flags=(f"--memory={least}",))
    assert peak - paged_peak == pytest.approx(report["job"]["peak_bytes"] - least, rel=0.2)
    assert least < peak - 256 * MIB


def test_a_batch_of_one_is_not_to_be_halved():
    with arena(profile=True) as step:
        advised.Net()(torch.randn(1, 1 << 14, 16)).mean().backward()
    assert {it.kind for it in step.report().advice} == {"checkpointing", "lower_precision"}


@pytest.mark.parametrize("spill", [False, True])
@isolated
def test_a_refusal_says_what_would_help(spill):
    with pytest.raises(torch.OutOfMemoryError) as caught, arena(limit="128MiB", spill=spill):
        advised.broadcasts(None)
    [note] = [note for note in caught.value.__notes__ if note.startswith("What would help")]
    assert place(advised.broadcasts, "norm") in note and "takes 625.0 MiB" in note


@isolated
def test_a_refused_forward_pass_is_told_no_grad_only_if_nothing_would_train():
    def refused(model):
        with pytest.raises(torch.OutOfMemoryError) as caught, arena(limit="200MiB"):
            model(torch.randn(64, 1024, 16))
        return "".join(caught.value.__notes__)

    model = advised.Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    assert "no_grad" in refused(model.eval()) and "no_grad" not in refused(model.train())
    assert "two halves" in refused(model)


@pytest.mark.parametrize("flag", ["--limit=300MiB", "--memory=1GiB"])
def test_the_report_after_a_refusal_advises_on_the_request(tmp_path, flag):
    source = "import torch\na = torch.ones(3200, 64)\n(a[:, None] - a[None]).norm(dim=-1)"
    ran = run(tmp_path, source, flags=[flag])
    [advice] = ran.report["advice"]
    assert (ran.returncode, advice["kind"], advice["line"]["line"]) == (1, "slices", 3)
    assert ran.job.least_memory_bytes > 2500 * MIB
