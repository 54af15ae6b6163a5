"""`torcharena run`, `torcharena doctor`, and the pytest plugin."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
import zipapp
from pathlib import Path

import pytest

from support import python, succeeds

TRAINING = """
    import sys, torch
    def main():
        model = torch.nn.Linear(64, 4096)
        optimizer, history = torch.optim.SGD(model.parameters(), 0.01, momentum=0.5), []
        samples = [torch.randn(16, 64) for _ in range(20)]
        for step in range(200):
            output = model(samples[step % 20])
            output.square().mean().backward()
            optimizer.step(); optimizer.zero_grad()
            history.append(output.detach() if "leak" in sys.argv else output.mean().item())
        print(__name__, sys.argv[1:])
        return (model, optimizer, samples, history) if "hold" in sys.argv else None
    state = main()
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *arguments, **environment):
        (tmp_path / "job.py").write_text(textwrap.dedent(source))
        return python("-m", "torcharena", "run", *arguments, cwd=tmp_path, **environment)

    return run


def test_run_tells_what_kept_growing_from_training_state(run, tmp_path):
    result = run(
        TRAINING, "--json", "r.json", "--html", "r.html", "job.py", "leak", "hold", "--json"
    )
    assert succeeds(result) == "__main__ ['leak', 'hold', '--json']\n"
    assert "job.py:11" in result.stderr and "state[3][199]" in result.stderr
    groups = json.loads((tmp_path / "r.json").read_text())["groups"]

    def total(kind):
        return sum(it["direct_bytes"] + it["pinned_bytes"] for it in groups if it["kind"] == kind)

    assert (total("leak"), total("live")) == (200 * 16 * 4096 * 4, 20 * 16 * 64 * 4)
    assert total("state") == 2 * 65 * 4096 * 4
    page = (tmp_path / "r.html").read_text()
    assert "Memory over time" in page and "The peak on cpu" in page and "state[3][199]" in page


def test_run_finds_a_leak_that_ends_with_main(run):
    result = run(TRAINING, "--fail-on-leak", "-m", "job", "leak")
    assert result.returncode == 23 and "held by   history[" in result.stderr


@pytest.mark.parametrize(
    "arguments", [["job.py", "hold"], ["--suppress", "history", "job.py", "leak"]]
)
def test_run_passes_a_clean_or_suppressed_program(run, arguments):
    result = run(TRAINING, "--fail-on-leak", *arguments)
    assert result.returncode == 0 and "Summary: no leaks" in result.stderr


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("sys.exit(7)", 7, ""),
        ("torch.ones(1 << 20)", 1, "OutOfMemoryError"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
    ],
)
def test_run_reports_however_the_program_ends_and_watches_its_threads(run, ending, code, message):
    source = f"""
        import signal, sys, threading, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        seen = []
        threading.Thread(target=lambda: [seen.append(torch.ones(9)) for _ in range(99)]).start()
        {ending}
    """
    result = run(source, "--fail-on-leak", "--limit", "1 mb", "job.py")
    assert result.returncode == code and message in result.stderr
    assert "in 99 objects" in result.stderr and "_cli" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "missing.py"),
        (["-c"], "name a script"),
        (["--limit", "2Gb", "job.py"], "bits"),
        (["--limit", "gpu=2GiB", "job.py"], "'gpu' is not a device"),
        (["--json", "job.py", "job.py"], "in a Python file"),
        (["--html", "other.py", "job.py"], "in a Python file"),
        (["--every", "1", "job.py"], "needs --json or --html"),
        (["--every", "nan", "--json", "r.json", "job.py"], "above zero"),
        (["--json", "no/folder.json", "job.py"], "cannot write"),
    ],
)
def test_run_refuses_bad_arguments_before_the_program_starts(run, arguments, cause):
    result = run("print('ran')", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and cause in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [["job.py", "--", "-m"], ["-m", "app.inner", "--json"], ["-mjob"], ["app"], ["app.pyz", "1"]],
)
def test_run_starts_a_program_as_python_does_and_leaves_torch_to_it(run, tmp_path, arguments):
    source = "import sys; print(__name__, __file__, sys.argv, sys.path[0], 'torch' in sys.modules)"
    (tmp_path / "app").mkdir()
    for name in ("__main__", "inner"):
        (tmp_path / "app" / f"{name}.py").write_text(source)
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    assert succeeds(run(source, *arguments)) == succeeds(python(*arguments, cwd=tmp_path))


def test_a_program_without_torch_still_leaves_its_report(run, tmp_path):
    result = run("print('ran')", "--json", "r.json", "job.py")
    assert succeeds(result) == "ran\n" and len(result.stderr.splitlines()) == 1
    assert json.loads((tmp_path / "r.json").read_text())["groups"] == []


def test_run_takes_no_kept_tensor_for_a_leak_and_sees_one_beside_an_import_of_ours(run):
    source = """
        import sys
        from torcharena import keep
        import torch
        held = []
        for _ in range(100):
            held.append((keep if "keep" in sys.argv else abs)(torch.ones(1 << 18)))
    """
    assert run(source, "--fail-on-leak", "job.py", "keep").returncode == 0
    assert run(source, "--fail-on-leak", "job.py").returncode == 23


def test_run_has_the_peak_of_worker_threads_as_it_goes_and_when_it_is_terminated(run, tmp_path):
    source = """
        import json, os, pathlib, signal, threading, time, torch
        def work():
            model = torch.nn.Sequential(torch.nn.Linear(512, 512, bias=False), torch.nn.Tanh())
            outputs = model(torch.ones(1024, 512))
            file = pathlib.Path("r.json")
            while not file.exists() or '"activation"' not in file.read_text():
                time.sleep(0.01)
            torch.ones(1 << 22)
            os.close(2)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        threading.Thread(target=work).start()
    """
    result = run(source, "--every", "0.05", "--json", "r.json", "--html", "r.html", "job.py")
    assert result.returncode == -signal.SIGTERM, result.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    rows = {(it["born"]["line"], it["module"], it["role"]): it["bytes"] for it in report["peak"]}
    assert rows == {
        (4, "0", "parameter"): 1 << 20,
        (5, None, "activation"): 2 << 20,
        (5, "1", "activation"): 2 << 20,
        (9, None, "other"): 16 << 20,
    }
    assert report["arenas"][0]["peak_bytes"] == 21 << 20
    assert "peak 21.0 MiB" in (tmp_path / "r.html").read_text()


def test_run_gives_torchs_own_error_the_largest_lines_and_then_the_peak(run):
    result = run("import torch\nheld = torch.ones(1 << 20)\ntorch.empty(1 << 50)", "job.py")
    error, peak = result.stderr.split("Peak on cpu: 4.0 MiB")
    assert "The largest live lines:\n  4.0 MiB in 1 tensor from " in error and "job.py:2" in error
    assert result.returncode == 1 and "held = torch.ones" in peak


def test_doctor_is_a_command_and_prints_no_unrelated_variable(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2"), monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [Path(sys.executable).with_name("torcharena"), "doctor", "--json"]
    output = succeeds(subprocess.run(command, capture_output=True, text=True))
    facts = json.loads(output)
    assert facts["self-test"] == "passed" and facts["problems"] == [] and "hunter2" not in output
    assert "OMP_NUM_THREADS=1" in facts["environment"]
    assert all(
        len(facts[kind]) == 1 for kind in ("C++ runtime", "OpenMP runtime", "malloc", "libtorch")
    )


def test_doctor_flags_a_second_runtime_and_survives_a_crash(tmp_path):
    loaded = next(
        line for line in Path("/proc/self/maps").read_text().splitlines() if "libstdc++" in line
    )
    shutil.copy(loaded.split()[-1], tmp_path / "libstdc++-1234.so.6")
    (tmp_path / "toolkit.py").write_text(
        "import torch, ctypes; ctypes.CDLL('./libstdc++-1234.so.6')"
    )
    (tmp_path / "crashes.py").write_text("import os; os.abort()")
    result = python(
        "-m", "torcharena", "doctor", "--import", "toolkit", "--import", "crashes", cwd=tmp_path
    )
    assert result.returncode == 1 and "more than one C++ runtime" in result.stdout
    assert "died with code -6 at import crashes" in result.stdout


@pytest.mark.parametrize(
    ("fake", "cause"),
    [
        ("__version__ = '1.0.0'", "but 1.0.0 is installed"),
        ("__version__ = '2.9.1'", "but 2.9.1 is installed"),
        ("__version__ = '2.10.0+cpu'\ncompiled_with_cxx11_abi = bool", "C++11 ABI"),
        ("raise ImportError", "cannot import torch"),
    ],
)
def test_another_torch_is_an_import_error_with_the_fix_and_doctor_still_runs(tmp_path, fake, cause):
    (tmp_path / "torch.py").write_text(fake)
    error = python("-c", "import torcharena", cwd=tmp_path).stderr.splitlines()[-1]
    assert error.startswith("ImportError") and cause in error
    assert "-m pip install" in error and "torch>=2.10" in error
    result = python("-m", "torcharena", "doctor", cwd=tmp_path)
    assert result.returncode == 1 and cause in result.stdout and "huge pages" in result.stdout


def test_an_unknown_setting_and_a_free_threaded_python_are_refused():
    assert (
        "TORCHARENA='of' is not known" in python("-c", "import torcharena", TORCHARENA="of").stderr
    )
    pretend = (
        "import sysconfig; sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1; import torcharena"
    )
    assert "needs the GIL" in python("-c", pretend).stderr


SUITE = """
    import pytest, torch
    cache = []
    def test_unmarked(): cache.append(torch.ones(1))
    @pytest.mark.no_leaks
    def test_clean(): local = torch.ones(1)
    @pytest.mark.no_leaks
    def test_leaky(): cache.append(torch.ones(1))
    @pytest.mark.no_leaks(suppress=["cache"])
    def test_suppressed(): cache.append(torch.ones(1))
    @pytest.mark.memory_limit("1KiB")
    def test_small(): torch.ones(256)
    @pytest.mark.memory_limit("1KiB")
    def test_large(): torch.ones(257)
    def test_after_a_failure(): torch.ones(257)
"""


@pytest.mark.parametrize("flags", [[], ["--torcharena-leaks"]])
def test_the_plugin_checks_marked_tests_or_all(pytester, flags):
    pytester.makepyfile(SUITE)
    result = pytester.runpytest_subprocess("--strict-markers", *flags)
    result.assert_outcomes(failed=2 + len(flags), passed=5 - len(flags))
    result.stdout.fnmatch_lines(
        ["*held by   test_*.cache[[]1]", "FAILED*test_leaky*", "FAILED*test_large*"]
    )


def test_the_plugin_does_not_even_import_torch_until_asked(pytester):
    pytester.makepyfile(
        "import sys\ndef test(request):\n assert 'torch' not in sys.modules\n"
        " assert request.config.pluginmanager.has_plugin('torcharena')"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
