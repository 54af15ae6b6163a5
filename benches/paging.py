"""Whole jobs under `torcharena run --memory`, beside the plain job and the usual remedies.

Each side is a process, measured from outside. They take turns, and are stopped in between.
The limit is the job's imports, plus a quarter of the rest of its plain peak.
"""

import argparse
import contextlib
import mmap
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
FOLDER = "/var/tmp"
REMEDIES = {"resnet50": None, "bert": "checkpointing", "gpt2": None, "prefill": "disk_offload"}
# The first makes the optimizer's state, and the pager learns from the second.
WARM_UP = 3


def field(path, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)[1])


class Side:
    def __init__(self, job, remedy="none", limit=None):
        run = ["-m", "torcharena", "run", f"--memory={limit}", f"--spill-folder={FOLDER}"]
        script = [Path(__file__).with_name("jobs.py"), job, remedy]
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *(run if limit else []), *script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )
        self.imports, self.losses, self.steps = int(self.read_line()), [], []
        self.pid, self.limit = self.process.pid, limit
        # Under `run`, the program is the supervisor's first child.
        if limit:
            self.pid = int(
                Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()[0]
            )
        self.proc = Path(f"/proc/{self.pid}")
        self.read_line()
        for _ in range(WARM_UP):
            self.step()
        self.steps.clear()

    def read_line(self):
        line = self.process.stdout.readline()
        if not line:
            self.errors.seek(0)
            raise SystemExit(self.errors.read())
        return line

    def step(self):
        """Notes its seconds, and the bytes that went to the disk and came from it."""

        def counters():
            moved = (field(self.proc / "io", it) for it in ("write_bytes", "read_bytes"))
            return time.perf_counter(), *moved

        before = counters()
        os.kill(self.pid, signal.SIGCONT)
        print(file=self.process.stdin, flush=True)
        self.losses.append(self.read_line())
        os.kill(self.pid, signal.SIGSTOP)
        self.steps.append([now - then for now, then in zip(counters(), before, strict=True)])

    def peak(self):
        return field(self.proc / "status", "VmHWM") << 10

    def file_bytes(self):
        files = [it for it in (self.proc / "fd").iterdir() if str(it.readlink()).startswith(FOLDER)]
        return sum(file.stat().st_size for file in files)

    def close(self):
        os.kill(self.pid, signal.SIGCONT)
        self.process.communicate()


def disk_speeds():
    """Writing and then reading 1 GiB past the page cache, in GB a second."""
    memory = mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(random.randbytes(len(memory)))
    file = os.open(FOLDER, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
    for transfer in os.pwritev, os.preadv:
        start = time.perf_counter()
        moved = sum(transfer(file, [memory], index * len(memory)) for index in range(16))
        yield moved / (time.perf_counter() - start) / 1e9
    os.close(file)


def compare(job, wanted, rounds):
    with contextlib.ExitStack() as stack:
        sides = {"plain": (plain := stack.enter_context(contextlib.closing(Side(job))))}
        limits = {
            "quarter": plain.imports + (plain.peak() - plain.imports) // 4,
            "fits": 2 * plain.peak(),
        }
        others = {name: {"limit": limit} for name, limit in limits.items() if name in wanted}
        if REMEDIES[job] and "remedy" in wanted:
            others[REMEDIES[job]] = {"remedy": REMEDIES[job]}
        for name, options in others.items():
            sides[name] = stack.enter_context(contextlib.closing(Side(job, **options)))
        for _ in range(rounds):
            for side in random.sample(list(sides.values()), len(sides)):
                side.step()
        seconds = statistics.median(step[0] for step in plain.steps)
        print(f"\n{job}: a step takes {seconds:.2f} s, and the imports {plain.imports // MIB} MiB")
        print(
            "| Side | Limit | Peak | Time | Quartiles | Written a step | Read | File |\n"
            + "|---" * 8
            + "|"
        )
        for name, side in sides.items():
            if side.limit and side.losses != plain.losses:
                raise SystemExit(f"{job} got other losses under {name}")
            ratios = [own[0] / other[0] for own, other in zip(side.steps, plain.steps, strict=True)]
            low, middle, high = statistics.quantiles(ratios, method="inclusive")
            _, written, read = map(statistics.median, zip(*side.steps, strict=True))
            print(
                f"| {name} | {side.limit // MIB if side.limit else ''} | {side.peak() // MIB} "
                f"| {middle:.2f} | {low:.2f} to {high:.2f} | {written // MIB:.0f} "
                f"| {read // MIB:.0f} | {side.file_bytes() // MIB} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(REMEDIES), help=", ".join(REMEDIES))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--sides", default="quarter,fits,remedy")
    options = parser.parse_args()
    print(
        "The disk writes {:.1f} GB a second, and reads {:.1f}. Sizes are in MiB.".format(
            *disk_speeds()
        )
    )
    for job in options.jobs:
        compare(job, options.sides.split(","), options.rounds)


if __name__ == "__main__":
    main()
