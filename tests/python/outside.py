"""Runs a job, and measures its memory from outside."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from support import TIMEOUT


def family(process):
    yield process
    for children in Path(f"/proc/{process}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from family(child)


def field(process, file, name):
    text = Path(f"/proc/{process}/{file}").read_text()
    return int(re.search(rf"^{name}:\s+(\d+)", text, re.MULTILINE)[1]) << 10


def _memory(root):
    """The kernel keeps one process's peak. Several are sampled, and shared pages count once.

    Libraries' pages count in full, as in `top`, though the test's own process has them too.
    """
    with contextlib.suppress(OSError, TypeError):  # one has just ended
        processes = list(family(root))
        highest = max(field(it, "status", "VmHWM") for it in processes)
        if len(processes) == 1:
            return highest
        # A fork or an exit in the middle of a reading would count some pages twice.
        totals = [_total(processes) for _ in range(2)]
        return max(min(totals), highest) if processes == list(family(root)) else 0
    return 0


def _total(processes):
    def shares(name):
        return sum(field(it, "smaps_rollup", name) for it in processes)

    files = max(shares("Pss_File"), *(field(it, "status", "RssFile") for it in processes))
    return shares("Pss_Anon") + shares("Pss_Shmem") + files


def measured(*arguments, **environment):
    """As `support.python`, and the result has the job's `peak`."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command, env = [sys.executable, *map(str, arguments)], {**os.environ, **environment}
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=env)
        peak, deadline = 0, time.monotonic() + TIMEOUT
        while process.poll() is None and time.monotonic() < deadline:
            peak = max(peak, _memory(process.pid))
            time.sleep(0.05)
        process.kill()
        output.seek(0), errors.seek(0)
        return SimpleNamespace(
            returncode=process.wait(), stdout=output.read(), stderr=errors.read(), peak=peak
        )
