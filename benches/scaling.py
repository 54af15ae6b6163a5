"""The CPU time of ten times a job, as a multiple of the job's. About 10 means a linear cost."""

import argparse
import contextlib
import gc
import multiprocessing
import queue
import resource
import signal
import statistics
import sys
import threading
import time
import types
from pathlib import Path

import torch

from torcharena import Budget, arena, keep, own

TRIES, ENOUGH_SECONDS, PATIENCE = 5, 2, 60
cpu = time.thread_time
STORED = []


def closing_handles(count):
    handles = [own(torch.ones(1)) for _ in range(count)]
    start = cpu()
    for handle in handles:
        handle.close()
    return cpu() - start


def closing_models_whose_weights_are_listed(count):
    handles = [own(torch.nn.Linear(2, 2)) for _ in range(count)]
    weights = [it.value.weight for it in handles]
    start = cpu()
    for handle in handles:
        handle.close()
    return cpu() - start


def closing_models_that_an_object_lists(count):
    server = types.SimpleNamespace(models=[torch.nn.BatchNorm1d(2) for _ in range(count)])
    server.handles = [own(it) for it in server.models]
    start = cpu()
    for handle in server.handles:
        handle.close()
    return cpu() - start


def closing_models_with_optimizers(count):
    handles = [own(torch.nn.Linear(2, 2)) for _ in range(count)]
    optimizers = [torch.optim.SGD(it.value.parameters()) for it in handles]
    start = cpu()
    for handle in handles:
        handle.close()
    return cpu() - start


def releasing_all_beside_a_carried_graph(count):
    weight, state = torch.ones(1, requires_grad=True), torch.ones(1)
    start = cpu()
    for _ in range(count):
        with arena(release="all"):
            stored = [torch.ones(1)]
            state = keep(state * weight + stored[0])
            STORED[:] = stored
    return cpu() - start


def nesting(count, make):
    start, held = cpu(), []
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(make())
            held += keep([torch.empty(2), torch.empty(1 << 15)])
    return cpu() - start


def nested_budgets(count):
    return nesting(count, lambda: Budget("1TiB"))


def nested_limits(count):
    return nesting(count, lambda: arena(limit="1TiB"))


def freeing_a_recurrent_graph(count):
    weight, outputs = torch.ones(1, requires_grad=True), []
    with arena(free_graphs=True):
        state = torch.ones(1)
        for _ in range(count):
            state = state * weight
            outputs.append(state + 1)
        start = cpu()
    return cpu() - start


def closing_on_another_thread(count):
    def generator():
        with arena():
            yield torch.ones(1).item()

    def finish():
        for job in iter(jobs.get, None):
            list(job)

    jobs = queue.Queue(50)
    closer = threading.Thread(target=finish, daemon=True)
    closer.start()
    start = time.process_time()
    for _ in range(count):
        next(job := generator())
        jobs.put(job)
    jobs.put(None)
    closer.join()
    return time.process_time() - start


def arena_lines_in_one_module(count):
    source = "".join(f"with arena(): v{number} = torch.empty(1)\n" for number in range(count))
    code = compile(source, f"<module {time.monotonic_ns()}>", "exec")
    start = cpu()
    exec(code, {"arena": arena, "torch": torch})
    return cpu() - start


def deep_nesting(count):
    def descend(levels):
        with arena():
            local = torch.empty(1)
            stored.append(torch.empty(1))  # escapes through every level above
            if levels > 1:
                descend(levels - 1)

    stored = []
    sys.setrecursionlimit(count + 1000)
    start = cpu()
    descend(count)
    return cpu() - start


def overlapping_arenas(count):
    start = cpu()
    older = arena().__enter__()
    for _ in range(count):
        newer = arena().__enter__()
        torch.empty(1)
        older.__exit__(None, None, None)
        older = newer
    older.__exit__(None, None, None)
    del older, newer
    return cpu() - start


def freshly_compiled_code(count):
    start = cpu()
    for _ in range(count):
        code = compile("with arena(): x = torch.empty(1)", f"<cell {time.monotonic_ns()}>", "exec")
        exec(code, {"arena": arena, "torch": torch})
    return cpu() - start


JOBS = {
    closing_handles: 500,
    closing_models_whose_weights_are_listed: 200,
    closing_models_that_an_object_lists: 200,
    closing_models_with_optimizers: 200,
    releasing_all_beside_a_carried_graph: 200,
    nested_budgets: 1000,
    nested_limits: 1000,
    freeing_a_recurrent_graph: 3000,  # too large for the CPU's cache, as its tenfold is
    closing_on_another_thread: 1000,
    arena_lines_in_one_module: 100,
    deep_nesting: 500,
    overlapping_arenas: 30_000,
    freshly_compiled_code: 1000,
}


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def measure(job, count):
    signal.alarm(PATIENCE)
    job(count // 10)
    before = resident()
    # In turn, so that a slow spell of the machine falls on both.
    pairs = []
    while len(pairs) < TRIES and sum(map(sum, pairs)) < ENOUGH_SECONDS:
        pairs.append((job(count), job(10 * count)))
    small, large = map(statistics.median, zip(*pairs, strict=True))
    print(f"{large / small:5.1f}  ({count:,} in {small * 1e3:.1f} ms)", end="")
    if job is freshly_compiled_code:
        print(
            f", and {(resident() - before) / (11 * count * len(pairs)):.0f} bytes kept each", end=""
        )
    print(flush=True)


def measure_apart(job, count):
    """In a process of its own, so that a crash stops no other job. Says whether it finished."""
    print(f"{job.__name__.replace('_', ' '):<42}", end="", flush=True)
    process = multiprocessing.get_context("fork").Process(target=measure, args=(job, count))
    process.start()
    process.join()
    if process.exitcode == -signal.SIGALRM:
        print(f"gave up after {PATIENCE} s")
    elif process.exitcode < 0:
        print(f"crashed with {signal.Signals(-process.exitcode).name}")
    elif process.exitcode:
        print("failed")
    return process.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the jobs with it in their name")
    word = parser.parse_args().word
    gc.freeze()  # or a collection of all that torch imported would fall on some tries only
    finished = [measure_apart(job, count) for job, count in JOBS.items() if word in job.__name__]
    sys.exit(not (finished and all(finished)))
