"""`torcharena diff`."""

import json
import random
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import MIB, python, succeeds
from torcharena import LeakError, _cli, arena, leak_check, snapshot

FIRST_RELEASE = Path(__file__).parent / "reports" / "first_release.json"
WITH_PEAK = Path(__file__).parent / "reports" / "with_peak.json"
PROGRAM = """\
import torch
model = torch.nn.Sequential(torch.nn.Linear(256, 256))
inputs = torch.ones(1024, 256)
outputs = model(inputs)
"""


@pytest.fixture
def diff(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, on paths, bytes, reports or JSON values."""

    def save(name, report):
        if isinstance(report, Path):
            return str(report)
        if not isinstance(report, bytes):
            report = (
                report.to_json() if hasattr(report, "to_json") else json.dumps(report)
            ).encode()
        Path(name).write_bytes(report)
        return name

    def diff(old, new, *options):
        files = save("old.json", old), save("new.json", new)
        monkeypatch.setattr(sys, "argv", ["torcharena", "diff", *files, *options])
        code = _cli.main()
        out, err = capfd.readouterr()
        return SimpleNamespace(code=code, out=re.sub(" +", " ", out), err=err)

    monkeypatch.chdir(tmp_path)
    return diff


def line(number, source, file="/ci/train.py", function="main"):
    return {"file": file, "line": number, "function": function, "source": source}


def row(size, born=None, device="cpu", module=None, role="other"):
    return {"device": device, "bytes": size, "born": born, "module": module, "role": role}


def leak(size, holder, born=None):
    return {"kind": "leak", "born": born, "holder": holder, "direct_bytes": size, "pinned_bytes": 0}


def report(*peak, groups=()):
    return json.loads(WITH_PEAK.read_bytes()) | {"peak": peak, "groups": groups}


def tables(out):
    """For each subject, the exact change and the label of each row."""
    found = {}
    for subject, body in re.findall(r"in bytes (\w+)\n((?: .*\n)+)", out):
        rows = re.findall(r"^(?: \S+ \w*B){3} (\S+) (.*)", body, re.MULTILINE)
        assert len(rows) == body.count("\n")
        found[subject] = [(int(size.replace(",", "")), label) for size, label in rows]
    return found


def test_an_edit_is_found_in_a_program_that_moved_to_another_folder(diff, tmp_path):
    def profile(folder, source):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.py").write_text(source)
        with arena(profile=True, release="none") as block:
            runpy.run_path(str(tmp_path / folder / "train.py"))
        return block.report()

    old = profile("main", PROGRAM)
    new = profile("branch", "# Twice the batch.\n\n" + PROGRAM.replace("1024", "2048"))
    result = diff(old, new, "--fail-over", "1MiB")
    assert result.code == 23 and "the peak on cpu grew by more than 1MiB" in result.err
    assert tables(result.out)["line"] == [
        (MIB, "train.py:5 (was train.py:3) inputs = torch.ones(2048, 256)"),
        (MIB, "train.py:6 (was train.py:4) outputs = model(inputs)"),
        (0, "(1 unchanged)"),
    ]
    assert (MIB, "0") in tables(result.out)["module"]
    assert diff(new, old, "--fail-over", "0").code == 0


def test_leak_checks_are_compared_by_their_leaks_and_their_total(diff):
    def check(count):
        rows = []
        with pytest.raises(LeakError) as caught, leak_check():
            rows.extend(torch.ones(256) for _ in range(count))
        return caught.value.report

    result = diff(check(2), check(5), "--fail-over", "100%")
    [(growth, label)] = tables(result.out)["leak"]
    assert (result.code, growth) == (23, 3072) and label.startswith("grew rows[*] test_diff.py:")


def test_snapshots_are_compared_by_live_tensors_and_cannot_pass_a_threshold(diff):
    old = snapshot()
    added = torch.ones(MIB)
    new = snapshot()
    assert (4 * MIB, "new added") in tables(diff(old, new).out)["group"]
    result = diff(old, new, "--fail-over", "1GiB")
    assert result.code == 2 and "old.json has no peak for" in result.err


def test_the_reports_of_both_releases_are_read_without_importing_torch():
    result = python("-X", "importtime", "-m", "torcharena", "diff", FIRST_RELEASE, WITH_PEAK)
    out = re.sub(" +", " ", succeeds(result))
    assert "torcharena._native" in result.stderr and not re.search(r" torch\b", result.stderr)
    assert "Peak on cpu: 10.2 MiB -> 60.3 MiB, +50.1 MiB (+52,534,204 B, +492.9%)" in out
    assert f"no roles, modules or lines in {FIRST_RELEASE}." in out
    assert [(size, *label.split()[:2]) for size, label in tables(out)["leak"]] == [
        (52166656, "new", "outputs[*]"),
        (-4980736, "gone", "rows[*]"),
        (-5398608, "gone", "losses[*]"),
    ]


@pytest.mark.parametrize("file", [FIRST_RELEASE, WITH_PEAK], ids=lambda file: file.stem)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_report_that_was_saved_again_has_not_changed(diff, file, encoding):
    document = json.loads(file.read_bytes()) | {"a_later_field": {}}
    text = json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n")
    result = diff(file, text.encode(encoding), "--fail-over", "0")
    assert result.code == 0 and result.out.count("no change") == 2
    assert all(label.startswith("same") for _, label in tables(result.out)["leak"])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        pytest.param(
            [line(1, "f()", r"C:\CI\Enc\net.py"), line(1, "f()", r"C:\CI\Dec\net.py")],
            [line(2, "f()", "/app/enc/net.py"), line(3, "f()", "/app/dec/net.py")],
            ["dec/net.py:3 (was Dec/net.py:1) f()", "enc/net.py:2 (was Enc/net.py:1) f()"],
            id="files of one name, from Windows",
        ),
        pytest.param(
            [line(1, "f()")],
            [line(1, "f()", "/ci/fit.py", "fit")],
            ["fit.py:1 (was train.py:1) f()"],
            id="a renamed file and function",
        ),
        pytest.param(
            [line(1, "f()"), line(2, "f()")],
            [line(2, "f()"), line(3, "f()")],
            ["train.py:2 (was train.py:1) f()", "train.py:3 (was train.py:2) f()"],
            id="equal lines keep their order",
        ),
        pytest.param(
            [line(1, "load()"), line(2, "f()"), line(7, "f()")],
            [line(6, "load()"), line(7, "f()")],
            [
                "train.py:6 (was train.py:1) load()",
                "train.py:7 (was train.py:2) f()",
                "(was train.py:7) f()",
            ],
            id="a line moves with its neighbour, to where an equal one was",
        ),
        pytest.param(
            [line(1, "loss.backward()")],
            [line(1, "x = torch.ones(3)")],
            ["train.py:1 x = torch.ones(3)", "(was train.py:1) loss.backward()"],
            id="another line at the same number",
        ),
        pytest.param(
            [line(1, "", "<string>"), line(2, "", "<string>")],
            [line(2, "", "<string>"), line(3, "", "<string>")],
            ["<string>:3", "<string>:2", "(was <string>:1)"],
            id="no source",
        ),
    ],
)
def test_lines_are_matched(diff, old, new, expected):
    result = diff(report(*(row(1, it) for it in old)), report(*(row(3, it) for it in new)))
    assert [label for _, label in tables(result.out)["line"]] == expected


def test_a_leak_is_followed_if_its_line_or_its_holder_stays(diff):
    old = [leak(1, "a[1]", line(1, "f()")), leak(1, "b['x']", line(2, "g(x, y)")), leak(4, None)]
    new = [leak(4, "c[9]", line(1, "f()")), leak(3, "b['y']", line(5, "other")), leak(1, "d")]
    assert tables(diff(report(groups=old), report(groups=new)).out)["leak"] == [
        (3, "grew c[*] train.py:1 f()"),
        (2, "grew b[*] train.py:5 other"),
        (1, "new d"),
        (-4, "gone native code"),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_each_table_adds_up_to_its_heading(diff, seed):
    def any_report():
        def born():
            file, source = pick(["a/x.py", "b/x.py", "y.py"]), pick(["", "f(x)", "f(y)", "g"])
            return pick([None, *[line(pick(range(4)), source, file)] * 5])

        peak = [row(pick(sizes), born(), module=str(pick(range(30)))) for _ in range(60)]
        leaks = [leak(pick(sizes), pick([None, "a[1]", "a[2]", "b"]), born()) for _ in range(20)]
        return report(*peak, groups=leaks)

    def growth(key, size):
        return sum(it[size] for it in new[key]) - sum(it[size] for it in old[key])

    pick, sizes = random.Random(seed).choice, [1, 1000, MIB + 1]
    old, new = any_report(), any_report()
    out, peak, leaks = diff(old, new).out, growth("peak", "bytes"), growth("groups", "direct_bytes")
    sums = {subject: sum(size for size, _ in rows) for subject, rows in tables(out).items()}
    assert sums == {"role": peak, "module": peak, "line": peak, "leak": leaks}
    assert f"({peak:+,} B" in out and f"({leaks:+,} B" in out and "more changed" in out


@pytest.mark.parametrize(
    ("threshold", "code"),
    [
        *((it, 0) for it in ("70", "1kB", "7%", "7.0 %")),
        *((it, 23) for it in ("69B", "6.99%", "0", "0MiB", "0%")),
        *((it, 2) for it in ("", "much", "-1", "1,5G", "1,5%", "-5%", "nan%", "1.5")),
    ],
)
def test_only_growth_above_the_threshold_fails(diff, threshold, code):
    result = diff(report(row(1000)), report(row(1070)), f"--fail-over={threshold}")
    assert result.code == code
    assert ("--fail-over takes" in result.err) == (code == 2)


def test_each_device_is_checked_on_its_own(diff):
    old, new = report(row(MIB)), report(row(1), row(1024, device="cuda:0"))
    result = diff(old, new, "--fail-over", "1000%")
    assert result.code == 23 and "the peak on cuda:0 grew" in result.err
    assert diff(old, new, "--fail-over", "1KiB").code == diff(old, new).code == 0
    result = diff(FIRST_RELEASE, new, "--fail-over", "1GiB")
    assert result.code == 2 and f"{FIRST_RELEASE} has no peak for cuda:0" in result.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (Path("missing.json"), "No such file"),
        (Path("."), "Is a directory"),
        (b"", "it is empty"),
        (b"<!doctype html>", "it is not JSON"),
        (b"\x80\x02pickle", "it is not JSON"),
        (WITH_PEAK.read_bytes()[:999], "it is not JSON"),
        (b"[" * 100_000, "it is not JSON"),
        ([], "it is JSON, but not a report"),
        ({"version": 1}, "it is not a whole report, since title is missing"),
        ({"version": 2}, "its version is 2, and this torcharena reads 1. Upgrade"),
        ({"version": True}, "version is true or false, but must be a whole number"),
        (report(row("12")), "peak[0].bytes is text, but must be a whole number"),
        (report(row(float("nan"))), "peak[0].bytes is a decimal number"),
        (report(row(1, device="CPU")), "peak[0].device is 'CPU', but must be a device"),
        (report(groups=[leak(1, "a") | {"kind": "Leak"}]), "groups[0].kind is 'Leak'"),
        (report(row(-1)), "peak[0].bytes is -1"),
        (report(*[row(2**62)] * 4), "its bytes add up to more"),
        (report(row(1, line(1, None))), "peak[0].born.source is null, but must be text"),
        (report(groups=[3]), "groups[0] is a whole number, but must be an object"),
        (report() | {"spilled_bytes": {"cpu": []}}, "spilled_bytes.cpu is a list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_gets_an_error_with_its_name_and_the_cause(diff, content, cause):
    result = diff(WITH_PEAK, content)
    name = content if isinstance(content, Path) else "new.json"
    assert (result.code, result.out) == (2, "")
    assert result.err.startswith(f"torcharena: cannot read {name}: {cause}")


def test_text_from_a_report_cannot_drive_the_terminal(diff):
    text = "é\x1b[2J\x9b\r\n\u202e\ud800"
    born = line(1, text, text, text)
    new = report(row(1, born, module=text, role=text), groups=[leak(1, text, born)])
    for result in (diff(report(), new), diff(Path("é\x1b[2J"), new)):
        assert r"é\x1b[2J" in result.out + result.err
        assert (result.out + result.err).replace("\n", "").isprintable()


def test_a_job_that_grew_outside_tensors_fails_beyond_the_noise(diff):
    def job(numpy):
        parts = {"libraries": 500 * MIB, "numpy": numpy * MIB}
        return json.loads(WITH_PEAK.read_text()) | {"job": {"parts": parts}}

    grown = diff(job(500), job(600), "--fail-over", "5%")
    assert grown.code == 23 and "the job as a whole" in grown.err
    assert "+100.0 MiB +104,857,600 numpy" in grown.out and "+10.0%" in grown.out
    assert diff(job(500), job(600), "--fail-over", "101MiB").code == 0
    assert diff(job(500), job(510), "--fail-over", "0").code == 0
    assert diff(WITH_PEAK, job(600), "--fail-over", "0").code == 0
