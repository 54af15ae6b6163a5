"""Helpers that several test files use."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import resource
import subprocess
import sys
import textwrap
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

MIB = 1 << 20
ROOT = Path(__file__).parents[2]
TIMEOUT = 300
# How many times slower the tests run than usual. `make sanitize` sets it.
slowdown = 1

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def run_strictly(test, arguments):
    """Runs the body of an isolated test here. A warning of ours or a stray error fails it."""

    def record(unraisable):
        stray.append(f"{unraisable.exc_type.__name__}: {unraisable.exc_value}")

    from torcharena import ArenaWarning

    stray = []
    sys.unraisablehook = threading.excepthook = record
    warnings.simplefilter("error", ArenaWarning)
    test.__wrapped__(**arguments)
    assert not stray, stray


def _run_isolated(module, name, arguments, outcome):
    try:
        run_strictly(getattr(importlib.import_module(module), name), arguments)
    except BaseException:
        outcome.send(traceback.format_exc()[-8000:])


def isolated(test):
    """Runs the test in a process of its own: it might crash, or it measures the whole process."""

    @functools.wraps(test)
    def launch(**arguments):
        failures, outcome = _processes.Pipe(duplex=False)
        call = (test.__module__, test.__name__, arguments, outcome)
        process = _processes.Process(target=_run_isolated, args=call)
        process.start()
        process.join(TIMEOUT)
        hangs = process.is_alive()
        process.kill()
        assert not failures.poll(), failures.recv()
        assert not hangs
        assert process.exitcode == 0

    return launch


def rounds(count):
    """The length of a long loop, so that the test still finishes under Memcheck."""
    return max(1, count // slowdown)


def python(*arguments, cwd=None, **environment):
    command, env = [sys.executable, *map(str, arguments)], {**os.environ, **environment}
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=env, timeout=TIMEOUT
    )


def program(source, **environment):
    return python("-c", textwrap.dedent(source), **environment)


def succeeds(result):
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def on_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def mebibytes(count):
    return torch.ones(count * MIB // 4)


def place(function, text):
    """`file.py:12`, for the first line of the function that contains the text."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(n for n, line in enumerate(lines) if text in line)
    return f"{Path(inspect.getfile(inspect.unwrap(function))).name}:{number}"


def same_bits(left, right):
    left, right = list(left), list(right)
    assert left
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))


@contextlib.contextmanager
def working_arenas(**options):
    """Gives a maker of arenas, and fails unless they saw tensors. Idle ones change no result."""
    from torcharena import arena

    def make():
        made.append(arena(**options))
        return made[-1]

    made = []
    yield make
    assert any(block.stats.born for block in made), "the arenas saw no tensor"


def tiny_llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2, **options)
    return LlamaForCausalLM(config).eval()
