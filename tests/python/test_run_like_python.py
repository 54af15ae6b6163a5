"""A program under `torcharena run` has the same output, files and exit code as under `python`."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support import TIMEOUT
from torcharena._job import STARTUP

# Enough births in one call for `run` to take a census as that returns.
WORK = """
import atexit, os, signal, sys, threading, time, weakref
import torch

def work(then=lambda: None):
    held = [None]
    for _ in range(200):
        held.append(torch.ones(4096))
    then()

class Loud:
    def __init__(self, name):
        self.name = name
    def __del__(self, write=os.write):
        write(1, self.name.encode() + b" is gone\\n")
"""

SCRIPTS = {
    "files left open": """
        log, raw = open("log", "w"), open("raw", "wb")
        print("loss", file=log), raw.write(b"bytes"), work()
    """,
    "finalizers, in order": """
        first, cycle = Loud("a global"), [Loud("a cycle")]
        cycle.append(cycle)
        weakref.finalize(first, print, "finalize", flush=True)
        atexit.register(lambda: print("atexit", torch.ones(2).sum(), flush=True))
        def main():
            local = Loud("a local")
            work()
        main()
        print("the end", flush=True)
    """,
    "an error with an open file": """
        def main():
            log, local = open("log", "w"), Loud("a local")
            print("so far", file=log)
            work(lambda: 1 / 0)
        main()
    """,
    "an excepthook": """
        sys.excepthook = lambda *error: print("hook", error[2].tb_frame.f_code.co_name)
        raise KeyError
    """,
    "exit with text": "work(lambda: sys.exit('no data'))",
    "exit from atexit": "atexit.register(os._exit, 9)",
    "a late thread": """
        late = lambda: (time.sleep(0.3), open("late", "w").write("done"), work())
        threading.Thread(target=late).start()
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        sys.exit(3)
    """,
    "Ctrl-C": "log = open('log', 'w'); log.write('saved'); work(lambda: signal.raise_signal(2))",
    "Ctrl-C as a call returns": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        start = time.monotonic()
        try:
            work(lambda: signal.setitimer(signal.ITIMER_REAL, 0.001))
            time.sleep(200)
        except KeyboardInterrupt:
            print("interrupted", time.monotonic() - start < 100)
    """,
    "Ctrl-C in a call's last operation": """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def main():
            held = [torch.ones(4096) for _ in range(200)]
            for _ in range(200):
                held.append(torch.ones(1))
            big = torch.ones(1500, 1500)
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            return big @ big
        try:
            main()
            for _ in range(1000):
                time.sleep(0.001)
        except KeyboardInterrupt:
            print("interrupted")
    """,
    "SIGTERM": """
        work(lambda: os.kill(os.getpid(), signal.SIGTERM))
        open("after", "w").close()
    """,
    "a handled SIGTERM": """
        print(signal.signal(signal.SIGTERM, lambda *_: sys.exit(5)))
        work(lambda: os.kill(os.getpid(), signal.SIGTERM))
    """,
    "a signal that it waits for": """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        os.kill(os.getpid(), signal.SIGUSR1), time.sleep(0.2)
        print(signal.sigwait([signal.SIGUSR1]))
    """,
    "a signal to its own group": """
        os.setpgid(0, 0), signal.signal(signal.SIGUSR1, lambda *_: print("got it"))
        os.killpg(0, signal.SIGUSR1), time.sleep(0.3)
    """,
    "a fork": """
        import warnings; warnings.simplefilter("ignore")
        if os.fork() == 0:
            open("child", "w").write("child"), sys.exit(4)
        print(os.wait()[1] >> 8)
    """,
    "what it can see": """
        import traceback
        print(sorted(globals()), sys.argv, sys.path, len(traceback.extract_stack()), sys.flags)
        print([it for it in os.environ if "TORCHARENA_RUN" in it])
        print(sys.orig_argv[1:], threading.enumerate()[1:], "sitecustomize" in sys.modules)
        print(input(), os.getpgrp(), sys.excepthook is sys.__excepthook__)
    """,
}


def outcome(folder, arguments, source, flags=(), **environment):
    """Runs it twice in the same folder, and returns what each run left."""
    for launcher in [], ["-m", "torcharena", "run"]:
        (folder / "job.py").write_text(source)
        before = set(folder.iterdir())
        result = subprocess.run(
            [sys.executable, *flags, *launcher, *arguments],
            input=source if arguments[0] == "-" else "a line\n",
            capture_output=True,
            text=True,
            cwd=folder,
            # NumPy's threads would take a signal that only the main thread blocks.
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **environment},
            timeout=TIMEOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        files = {it.name: it.read_bytes() for it in set(folder.iterdir()) - before if it.is_file()}
        for name in files:
            (folder / name).unlink()
        errors, _, report = result.stderr.partition("torcharena: the ")
        # Its children are found through this folder, which comes before the user's own.
        output = result.stdout.replace(STARTUP + os.pathsep, "")
        yield (result.returncode, output, errors.rstrip(), files), report


def compare(*arguments, **options):
    (plain, _), (watched, report) = outcome(*arguments, **options)
    assert watched == plain
    return plain, report


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_ends_as_it_does_under_python(tmp_path, name):
    plain, report = compare(tmp_path, ["job.py", "-m"], WORK + textwrap.dedent(SCRIPTS[name]))
    assert any(plain) and "Summary" in report


@pytest.mark.parametrize("start", [["-m", "job"], ["-c"], ["-"], ["--", "job.py"]], ids=" ".join)
def test_each_way_to_name_a_program_starts_it_as_python_does(tmp_path, start):
    source = WORK + textwrap.dedent(SCRIPTS["files left open"])
    source += "print(sys.argv, sys.path[0], __name__)\n1 / 0"
    arguments = [*start, *[source] * (start == ["-c"]), "--json", "x"]
    (code, _, _, files), report = compare(tmp_path, arguments, source)
    assert (code, files["log"]) == (1, b"loss\n") and "Peak on cpu" in report


@pytest.mark.parametrize("source", ["def broken(:", "import missing", "raise SystemExit(7)"])
def test_a_program_that_never_gets_to_torch_fails_as_it_does_under_python(tmp_path, source):
    (code, *_), report = compare(tmp_path, ["job.py"], source)
    assert code and "did not import torch" in report


def test_the_programs_own_modules_and_the_environments_sitecustomize_are_the_ones_found(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.note = 'customized'")
    source = """if True:
        import os, sys
        print(sys.note, sorted(sys.modules), os.environ["PYTHONPATH"])
    """
    (_, output, *_), _ = compare(tmp_path, ["job.py"], source, PYTHONPATH="site")
    assert output.startswith("customized")


@pytest.mark.parametrize("first", ["html", "torch"])
def test_a_file_of_the_programs_does_not_stand_in_for_a_module_that_run_needs(tmp_path, first):
    (tmp_path / "html.py").write_text("print('imported')\nis_own = True")
    source = f"import {first}; print('between'); import torch, html; print(html.is_own)"
    (code, *_), report = compare(tmp_path, ["job.py"], source)
    assert code == 0 and "Summary" in report


@pytest.mark.parametrize("flags", [["-O", "-u", "-Wignore", "-Xdev"], ["-I"]], ids=" ".join)
def test_the_interpreters_flags_reach_the_program(tmp_path, flags):
    source = """if True:
        import os, sys, torch
        print(__debug__, sys.stdout.write_through, sys.flags.dev_mode, sys.flags.safe_path)
        print(sys.path, os.environ["PYTHONPATH"])
    """
    (code, *_), report = compare(tmp_path, ["job.py"], source, flags, PYTHONPATH="elsewhere")
    assert code == 0 and "Summary" in report
