"""Arenas beside stock PyTorch and other allocators: each run in its own process, interleaved."""

import argparse
import contextlib
import ctypes.util
import hashlib
import json
import os
import resource
import statistics
import subprocess
import sys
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
WARM_UP = 2


def mebibytes(field):
    line = next(
        it for it in Path("/proc/self/status").read_text().splitlines() if it.startswith(field)
    )
    return int(line.split()[1]) / 1024


def measure(workload, side):
    import torch
    from workloads import WORKLOADS

    scope = contextlib.nullcontext
    if side == "arena":
        from torcharena import arena as scope
    torch.set_num_threads(2)
    torch.manual_seed(0)
    step, steps = WORKLOADS[workload](scope)
    Path("/proc/self/clear_refs").write_text("5")  # the peak of loading is not the work's
    at_start, digest = mebibytes("VmRSS"), hashlib.sha256()
    for _ in range(WARM_UP):
        step()
    faults, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_minflt, 0.0
    for _ in range(steps):
        start = time.perf_counter()
        output = step()
        seconds += time.perf_counter() - start
        digest.update(output.numpy().data)
        del output
    return {
        "ms": 1000 * seconds / steps,
        "faults": (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / steps,
        "peak": mebibytes("VmHWM"),
        "growth": mebibytes("VmHWM") - at_start,
        "output": digest.hexdigest(),
    }


def environment(side):
    """`None` if the side's library is not installed."""
    library, variables = SIDES[side]
    preload = ctypes.util.find_library(library) if library else ""
    return None if preload is None else {**os.environ, "LD_PRELOAD": preload, **variables}


def launch(workload, side):
    command = [sys.executable, __file__, "--measure", side, workload]
    child = subprocess.run(command, env=environment(side), capture_output=True, text=True)
    if child.returncode:
        raise SystemExit(f"{workload} failed with {side}:\n{child.stderr}")
    return json.loads(child.stdout.splitlines()[-1])


def compare(workload, sides, rounds):
    """Prints a row for each side, and returns its speed as a multiple of the first side's."""
    runs = {side: [] for side in sides if environment(side)}
    for turn in range(rounds):
        for side in list(runs)[:: -1 if turn % 2 else 1]:
            runs[side].append(launch(workload, side))
    if len({run["output"] for side in runs for run in runs[side]}) > 1:
        raise SystemExit(f"the outputs of {workload} differ: {runs}")

    def median(side, field):
        return statistics.median(run[field] for run in runs[side])

    speeds = {side: median(sides[0], "ms") / median(side, "ms") for side in runs}
    for side in sides:
        if side not in runs:
            print(f"{workload:<18} {side:<9} missing")
            continue
        times = [run["ms"] for run in runs[side]]
        spread = (max(times) - min(times)) / median(side, "ms")
        print(
            f"{workload:<18} {side:<9} {median(side, 'ms'):8.2f} {spread:7.0%} {speeds[side]:6.2f} "
            f"{median(side, 'faults'):12.0f} "
            f"{median(side, 'peak'):9.0f} {median(side, 'growth'):11.0f}",
            flush=True,
        )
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
    axes.set_xticks(range(len(speeds)), speeds, fontsize=9)
    axes.set_ylabel("speed, as a multiple of stock")
    axes.legend(frameon=False, ncols=len(sides))
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith("svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="all of them by default")
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="FILE")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.workloads[0], options.measure)))
    from workloads import WORKLOADS

    print("workload           side       ms/step  spread  speed  faults/step  peak MiB  growth MiB")
    sides = options.sides.split(",")
    speeds = {name: compare(name, sides, options.rounds) for name in options.workloads or WORKLOADS}
    print("All sides gave the same outputs.")
    if options.chart:
        draw(speeds, options.chart)


if __name__ == "__main__":
    main()
