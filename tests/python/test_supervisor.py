"""The supervisor of `torcharena run` stands between the program and its user unnoticed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from runs import RUN

from support import MIB, TIMEOUT, program
from torcharena._cli.supervisor.history import History
from torcharena._cli.supervisor.process import Process
from torcharena._cli.supervisor.sampler import Sample

COUNTS_SIGNALS = """
import os, signal, sys
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda *_: None)
print(os.getpid(), flush=True)
input()
print(*os.read(reader, 99))
"""


@contextlib.contextmanager
def started(source):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, *RUN, "-c", source]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_program_once_whoever_it_is_sent_to(send):
    with started(COUNTS_SIGNALS) as process:
        process.stdout.readline()
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
            send(process.pid, number)
            time.sleep(1)
        output, _ = process.communicate("\n", TIMEOUT)
    assert (process.returncode, output) == (0, "2 15 10\n")


def test_the_program_dies_with_its_supervisor():
    with started(COUNTS_SIGNALS) as process:
        status = Path(f"/proc/{process.stdout.readline().strip()}/status")
        process.kill()
        assert process.stdout.read() == ""
        with contextlib.suppress(OSError):  # it has been waited for
            assert "RssAnon" not in status.read_text()


def test_a_reader_sees_the_end_of_an_output_that_the_program_has_closed():
    with started("import os; os.close(1); os.read(0, 1); os._exit(3)") as process:
        assert process.stdout.read() == ""
        process.stdin.close()
        assert process.wait(TIMEOUT) == 3


def test_the_report_is_written_as_the_job_nears_what_its_container_allows(tmp_path):
    """The container's figure is made up, and the whole group is then killed, as Kubernetes does."""
    job = f"""
import os, time, torch
held = torch.ones(600 << 18)
while not os.path.exists({str(tmp_path / "r.json")!r}):
    time.sleep(0.1)
time.sleep(1), os.killpg(0, 9)
"""
    source = f"""
        import os, sys
        sys.argv = ["torcharena", "run", "--json", {str(tmp_path / "r.json")!r}, "-c", {job!r}]
        from torcharena import _cli
        from torcharena._cli import run
        os.setsid()
        run._memory = lambda *given, real=run._memory: (real(*given)[0], 600 << 20)
        _cli.main()
    """
    ended = program(source)
    assert ended.returncode == -signal.SIGKILL
    assert ended.stderr.count("the job is near the 600.0 MiB that it may have") == 1
    assert json.loads((tmp_path / "r.json").read_text())["job"]["parts"]["tensors"] > 100 * MIB


def test_what_is_remembered_of_a_long_job_is_bounded_and_has_its_peak():
    history = History()
    for number in range(40 * 3600):
        parts = Counter(tensors=9 if number == 777 else 1)
        history.add(Sample(number / 40, parts, 0, {}, 0, {}, {}))
    for pid in range(2000):
        history.retire(Process(pid, readings=2, own_bytes=pid))
    assert len(history.samples) <= 256 and max(it.total for it in history.samples) == 9
    assert [process.pid for process in history.ended] == list(range(2000 - 256, 2000))
