"""Profiles, `torcharena run` and out-of-memory errors keep each device apart."""

import json
import re
import textwrap
from collections import Counter

import pytest
import torch
from torch import nn

from gpu import needs_two_gpus, on_gpu, settle
from support import MIB, place, python
from torcharena import arena


def model_on(device):
    layers = nn.Linear(1024, 1024, bias=False), nn.Tanh(), nn.Linear(1024, 1024, bias=False)
    return nn.Sequential(*layers).to(device)


def peaks(rows):
    return sum((Counter({row.device: row.bytes}) for row in rows), Counter())


def test_what_autograds_threads_make_has_its_line_module_and_role():
    def step():
        loss = model(torch.ones(256, 1024, device="cuda")).sum()
        loss.backward()

    model = model_on("cuda")
    step(), model.zero_grad()
    with arena(profile=True) as block:
        step()
    report = block.report()
    assert peaks(report.peak) == {"cuda:0": block.stats_on("cuda").peak_bytes}
    gradients = {row.module: row for row in report.peak if row.bytes >= 4 * MIB}
    assert gradients.keys() == {"0", "2"}
    for row in gradients.values():
        assert row.role == "gradient" and str(row.born).endswith(place(step, "backward"))
    assert any(row.role == "activation" and row.bytes == MIB for row in report.peak)
    assert re.search(r"From before the block, on cuda:0: .* parameter", str(report))


@needs_two_gpus
def test_each_device_has_its_own_peak_and_no_form_adds_them():
    with arena(profile=True) as block:
        on_gpu(3), on_gpu(5, "cuda:1")
        on_gpu(11, "cpu")
    report = block.report()
    assert peaks(report.peak) == {"cuda:0": 3 * MIB, "cuda:1": 5 * MIB, "cpu": 11 * MIB}
    for form in (str(report), report.to_html()):
        assert "3.0 MiB on cuda:0 and 5.0 MiB on cuda:1 and 11.0 MiB on cpu" in form
        assert re.findall(r"Peak on (\w+(?::\d)?)", form) == ["cuda:0", "cuda:1", "cpu"]
        assert not re.search(r"\b19\.0 MiB", form)


def test_a_refusal_on_autograds_thread_lists_the_gradients_of_that_device_alone():
    def step():
        (first.sum() + second.sum()).backward()

    first, second = (torch.ones(MIB, device="cuda", requires_grad=True) for _ in range(2))
    with pytest.raises(torch.OutOfMemoryError) as caught, arena(limit={"cuda": "6MiB"}):
        elsewhere = on_gpu(9, "cpu")
        step()
    first = str(caught.value).split("The largest live lines:\n  ")[1].splitlines()[0]
    assert first.startswith("4.0 MiB") and first.endswith(f"{place(step, 'backward')} (gradients)")


@needs_two_gpus
@pytest.mark.parametrize("options", [{}, {"limit": {"cuda": "9TiB"}}, {"profile": True}])
def test_torchs_own_error_gets_the_lines_of_the_device_that_ran_out(options):
    settle()
    with pytest.raises(torch.OutOfMemoryError) as caught, arena(**options):
        held = on_gpu(1, "cpu"), on_gpu(2), on_gpu(3, "cuda:1")
        on_gpu(1 << 20, "cuda:1")
    [note] = [it for it in caught.value.__notes__ if not it.startswith("What would help:")]
    heading, line = note.split("\n  ")
    assert "holds 3.0 MiB on cuda:1" in heading
    assert line.startswith("3.0 MiB in 1 tensor") and line.endswith(place(on_gpu, "torch.empty"))


@needs_two_gpus
def test_run_takes_a_limit_for_each_device_and_reports_each(tmp_path):
    source = """
        import torch
        def take(mebibytes, device):
            return torch.empty(mebibytes << 20, dtype=torch.uint8, device=device)
        held = [take(1, "cpu"), take(2, "cuda:0"), take(4, "cuda:1")]
        for device in "cpu", "cuda:0":
            try:
                take(1, device)
            except torch.OutOfMemoryError:
                print("refused", device)
        take(1, "cuda:1")
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    limits = ["--limit", "1MiB", "--limit", "cuda=2MiB", "--limit=cuda:1=4MiB"]
    result = python("-m", "torcharena", "run", *limits, "--json", "r.json", "job.py", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "refused cpu\nrefused cuda:0\n"), result.stderr
    assert re.search(r"largest live lines:\n  4\.0 MiB in 1 tensor from \S*job.py:4", result.stderr)
    rows = json.loads((tmp_path / "r.json").read_text())["peak"]
    found = [(row["device"], row["bytes"] // MIB) for row in rows]
    assert found == [("cuda:1", 4), ("cuda:0", 2), ("cpu", 1)]
