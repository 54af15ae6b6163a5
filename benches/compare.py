"""Arenas beside stock PyTorch and other allocators: each in its own process, taking turns."""

import argparse
import contextlib
import ctypes.util
import hashlib
import json
import os
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# As in PyTorch's performance tuning guide.
JEMALLOC = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,"
    "dirty_decay_ms:-1,muzzy_decay_ms:-1"
)
SIDES = {
    "stock": (None, {}),
    "tcmalloc": ("tcmalloc_minimal", {}),
    "jemalloc": ("jemalloc", {"MALLOC_CONF": JEMALLOC}),
    "mimalloc": ("mimalloc", {}),
    "THP": (None, {"THP_MEM_ALLOC_ENABLE": "1"}),
    "arena": (None, {}),
}
WARM_UP = 1
# An arena may grow by this multiple of stock's growth, plus this many MiB.
MOST_GROWTH = 1.05, 16


def mebibytes(field):
    line = next(
        it for it in Path("/proc/self/status").read_text().splitlines() if it.startswith(field)
    )
    return int(line.split()[1]) / 1024


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def measure(workload, side):
    """Prints a line when it is ready, and after each turn that its parent asks for."""
    import torch
    from workloads import WORKLOADS

    scope = contextlib.nullcontext
    if side == "arena":
        from torcharena import arena as scope
    torch.set_num_threads(2)
    torch.manual_seed(0)
    step, turns, steps = WORKLOADS[workload](scope)
    print(turns, flush=True)
    input()
    Path("/proc/self/clear_refs").write_text("5")  # the peak of loading is not the work's
    at_start, digest = mebibytes("VmRSS"), hashlib.sha256()
    while True:
        faults, seconds = page_faults(), 0.0
        for _ in range(steps):
            start = time.perf_counter()
            output = step()
            seconds += time.perf_counter() - start
            digest.update(output.numpy().data)
            del output
        turn = {
            "ms": 1000 * seconds / steps,
            "faults": (page_faults() - faults) / steps,
            "peak": mebibytes("VmHWM"),
            "growth": mebibytes("VmHWM") - at_start,
            "output": digest.hexdigest(),
        }
        print(json.dumps(turn), flush=True)
        input()


def environment(side):
    """`None` if the side's library is not installed."""
    library, variables = SIDES[side]
    preload = ctypes.util.find_library(library) if library else ""
    return None if preload is None else {**os.environ, "LD_PRELOAD": preload, **variables}


class Process:
    """Stopped between its turns, so that its threads neither spin nor give memory back."""

    def __init__(self, workload, side, cleanup):
        self.name = f"{workload} with {side}"
        self.errors = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        command = [sys.executable, __file__, "--measure", side, workload]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.child = subprocess.Popen(command, env=environment(side), text=True, **pipes)
        cleanup.enter_context(self.child)
        cleanup.callback(self.child.kill)

    def answer(self):
        line = self.child.stdout.readline()
        if not line:
            self.errors.seek(0)
            raise SystemExit(f"{self.name} failed:\n{self.errors.read()}")
        self.child.send_signal(signal.SIGSTOP)
        return json.loads(line)

    def take_turn(self):
        self.child.send_signal(signal.SIGCONT)
        print(file=self.child.stdin, flush=True)
        return self.answer()


def play_round(workload, sides):
    """Short turns, so that a slow spell of the machine falls on all sides alike."""
    with contextlib.ExitStack() as cleanup:
        processes = {side: Process(workload, side, cleanup) for side in sides}
        (count,) = {process.answer() for process in processes.values()}
        turns = [
            {side: processes[side].take_turn() for side in random.sample(sides, len(sides))}
            for _ in range(WARM_UP + count)
        ]
    if len({result["output"] for result in turns[-1].values()}) > 1:
        raise SystemExit(f"the outputs of {workload} differ: {turns[-1]}")
    return turns[WARM_UP:]


def compare(workload, sides, count):
    """Prints a row for each side, and returns its speed as a multiple of the first side's."""
    present, speeds, growths = [side for side in sides if environment(side)], {}, {}
    rounds = [play_round(workload, present) for _ in range(count)]
    turns, ends = [turn for turns in rounds for turn in turns], [turns[-1] for turns in rounds]
    for side in sides:
        if side not in present:
            print(f"{workload:<18} {side:<9} missing")
            continue
        ratios = [turn[present[0]]["ms"] / turn[side]["ms"] for turn in turns]
        low, speeds[side], high = statistics.quantiles(ratios)
        ms = statistics.median(turn[side]["ms"] for turn in turns)
        faults = statistics.mean(turn[side]["faults"] for turn in turns)
        peak, growths[side] = (
            statistics.median(end[side][it] for end in ends) for it in ("peak", "growth")
        )
        print(
            f"{workload:<18} {side:<9} {ms:8.2f} {speeds[side]:6.2f} {low:5.2f} to {high:5.2f} "
            f"{faults:12.0f} {peak:9.0f} {growths[side]:11.0f}",
            flush=True,
        )
    if {"stock", "arena"} <= growths.keys():
        allowed = MOST_GROWTH[0] * growths["stock"] + MOST_GROWTH[1]
        share = growths["arena"] / allowed
        print(f"{workload:<18} grew by {share:.2f} of the {allowed:.0f} MiB allowed")
    return speeds


def draw(speeds, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes, sides = figure.subplots(), list(next(iter(speeds.values())))[1:]
    for number, side in enumerate(sides):
        places = [
            row + (number + 0.5 - len(sides) / 2) * 0.8 / len(sides) for row in range(len(speeds))
        ]
        colour = "#d9480f" if side == "arena" else str(0.3 + 0.15 * number)
        axes.bar(
            places,
            [row[side] for row in speeds.values()],
            0.8 / len(sides),
            label=side,
            color=colour,
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(speeds)), speeds, fontsize=8)
    axes.set_ylabel("speed, as a multiple of stock")
    figure.legend(loc="outside upper center", frameon=False, ncols=len(sides))
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith("svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="all of them by default")
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.workloads[0], options.measure)
    from workloads import ADVERSE, WORKLOADS

    columns = " ms/step  speed      quartiles  faults/step  peak MiB  growth MiB"
    print(f"{'workload':<18} {'side':<9} {columns}")
    sides = options.sides.split(",")
    speeds = {name: compare(name, sides, options.rounds) for name in options.workloads or WORKLOADS}
    print("All sides gave the same outputs.")
    if options.chart:
        draw({name: row for name, row in speeds.items() if name not in ADVERSE}, options.chart)


if __name__ == "__main__":
    main()
