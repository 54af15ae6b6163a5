"""The small costs, as ratios from one run. `--instructions` counts them with callgrind."""

import argparse
import contextlib
import gc
import importlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

ROUNDS, REPEATS = 301, 500


def timer(statement, **names):
    return timeit.Timer(statement, "x = torch.ones(4)", globals={"torch": torch, **names})


def serve(pipe, modules):
    for name in modules:
        importlib.import_module(name)
    add = timer("x + x")
    while pipe.recv():
        pipe.send(add.timeit(REPEATS))


def in_another_process(*modules):
    """Times `x + x` where these were imported, and no arena has ever opened."""
    pipe, other_end = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    context.Process(target=serve, args=(other_end, modules), daemon=True).start()
    return lambda: pipe.send(True) or pipe.recv()


def in_turn(*samplers):
    """Samples each in turn, so that a slow spell of the machine falls on all."""
    return list(zip(*([sample() for sample in samplers] for _ in range(ROUNDS)), strict=True))


def show(title, numerators, denominators):
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    print(f"{title:<58} {middle:5.2f}  (quartiles {low:.2f} to {high:.2f})", flush=True)


def small_costs():
    # On one core, since two cores of a shared machine need not run at one speed.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    stock, imported = in_another_process(), in_another_process("torcharena")
    from torcharena import arena

    def run(statement, scope=contextlib.nullcontext):
        timed = timer(statement, arena=arena)

        def sample():
            with scope():
                return timed.timeit(REPEATS)

        return sample

    plain, bare, inside, outside, no_grad, empty, bound, releasing = in_turn(
        stock,
        imported,
        run("x + x", arena),
        run("x + x"),
        run("with torch.no_grad(): pass"),
        run("with arena(): pass"),
        run("y = x + x"),
        run("with arena(): y = x + x"),
    )
    show("x + x after a bare import / stock", bare, plain)
    show("x + x in an arena / stock", inside, plain)
    show("x + x outside arenas, once one has opened / stock", outside, plain)
    show("empty arena / no_grad", empty, no_grad)
    show(
        "arena that releases one tensor / no_grad",
        [a - b for a, b in zip(releasing, bound, strict=True)],
        no_grad,
    )


def exit_seconds(count):
    from torcharena import arena

    stored = []
    with arena():
        local = [torch.empty(1) for _ in range(count // 2)]
        stored += [torch.empty(1) for _ in range(count // 2)]
        start = time.perf_counter()
    return time.perf_counter() - start


def report_seconds(count):
    from torcharena import LeakError, leak_check

    stored = []
    with contextlib.suppress(LeakError), leak_check():
        stored += [torch.empty(1) for _ in range(count)]
        start = time.perf_counter()
    return time.perf_counter() - start


def scaling():
    def best(function, count, tries=3):
        return min(function(count) for _ in range(tries))

    for count in (10_000, 100_000, 1_000_000):
        each = 1e9 * best(exit_seconds, count) / count
        print(f"exit with {count:>9,} survivors: {each:.0f} ns each")
    alone = best(exit_seconds, 1000, 50)
    unrelated = [[torch.empty(1)] for _ in range(500_000)]
    beside = best(exit_seconds, 1000, 50)
    print(f"exit beside a million unrelated objects / without them: {beside / alone:.2f}")
    del unrelated
    gc.collect()
    from transformers import AutoModel, Trainer  # noqa: F401  # a heap of realistic size

    for count in (100_000, 1_000_000):
        print(
            f"report on {count:>9,} live tensors: {best(report_seconds, count, 2):.2f} s",
            flush=True,
        )


COUNTED = """
import contextlib, functools, os, sys, torch
def count(statement, scope=contextlib.nullcontext):
    exec(f"def loop(n):\\n x = torch.ones(4)\\n for _ in range(n):\\n  {statement}", globals())
    with scope():
        loop(200)
        functools.reduce(lambda *_: loop(2000), [0, 0])
    os.getppid()
os.getppid()
count("x + x")
from torcharena import arena
os.getppid()
count("x + x", arena)
count("x + x")
count("with torch.no_grad(): pass")
count("with arena(): pass")
count("with arena(): y = x + x")
os._exit(0)
"""


def instructions():
    """Callgrind counts only inside `reduce`, and writes its total out at each `getppid`."""
    with tempfile.TemporaryDirectory() as folder:
        options = [
            "--toggle-collect=functools_reduce",
            "--toggle-collect=_functools_reduce",
            "--dump-before=getppid",
        ]
        command = ["valgrind", "--tool=callgrind", *options, sys.executable, "-c", COUNTED]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        dumps = sorted(
            Path(folder).glob("callgrind.out.*.*"), key=lambda path: int(path.suffix[1:])
        )
        totals = [
            int(re.search(r"^totals: (\d+)", it.read_text(), re.MULTILINE)[1]) / 2000
            for it in dumps
        ]
    stock, _, inside, outside, no_grad, empty, releasing = totals[-7:]
    print(f"x + x takes {stock:.0f} instructions, and no_grad {no_grad:.0f}")
    print(f"x + x in an arena / stock: {inside / stock:.3f}; outside: {outside / stock:.3f}")
    print(f"empty arena / no_grad: {empty / no_grad:.2f}")
    print(f"arena that releases one tensor / no_grad: {(releasing - stock) / no_grad:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instructions", action="store_true")
    if parser.parse_args().instructions:
        instructions()
    else:
        small_costs()
        scaling()
