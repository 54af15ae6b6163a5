"""Kills a job at 1.25 GiB of resident memory, as a container would. `--memory` fits it."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

MIB = 1 << 20
JOB = str(Path(__file__).with_name("large_model.py"))


def resident(pid):
    """Of a process and its children. Pages that they share count more than once."""
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096
        return own + sum(map(resident, children))
    return 0


def run(*arguments, most=float("inf")):
    """Returns what the job printed, or None if it was killed."""
    print(f"\n$ python {' '.join(arguments).replace(JOB, 'large_model.py')}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    job = subprocess.Popen([sys.executable, *arguments], **pipes, text=True)
    peak = 0
    while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
        peak = max(peak, resident(job.pid))
        if peak > most:
            os.kill(job.pid, 9)
        time.sleep(0.005)
    output, job.returncode = job.stdout.read(), os.waitstatus_to_exitcode(ended[1])
    verdict = {0: "Finished", -9: "Killed"}.get(job.returncode, "Failed")
    print(f"{output}{verdict}, with a peak of {peak >> 20:,} MiB.")
    return output if job.returncode == 0 else None


print("With no limit:")
expected = run(JOB)
print("\nIn a container of 1,280 MiB:")
killed = run(JOB, most=1280 * MIB)
found = run("-m", "torcharena", "run", "--memory", "1200MiB", JOB, most=1280 * MIB)
if killed is not None or not found or found != expected:
    sys.exit("The job should have been killed, and then have given the same losses.")
