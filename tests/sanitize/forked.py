"""Runs `@isolated` tests under Memcheck, each in a fork of one process that has imported torch.

One that uses up its processor time is stopped, and proves nothing, so nearly all must finish. An
assertion, a crash, a hang or a Memcheck error fails the run.
"""

import ctypes
import enum
import inspect
import itertools
import os
import resource
import signal
import tempfile
import time
import traceback
from pathlib import Path

import torch

from support import TIMEOUT, isolated, run_strictly
from torcharena import arena, release

SECONDS_FOR_EACH = 90
LEAST_FINISHED_SHARE = 0.95
MEMCHECK_FOUND = 99  # as in run.sh

_folder = tempfile.TemporaryDirectory()


class Outcome(enum.Enum):
    PASSED = "passed"
    STOPPED = "did not finish"
    MEMORY_ERROR = "made a memory error"
    FAILED = "failed"
    HUNG = "hung"


def cases(test):
    """The arguments for each case. A test that needs any fixture but `tmp_path` has none."""

    def choices(names, rows):
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        return [dict(zip(names, row if len(names) > 1 else [row], strict=True)) for row in rows]

    marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
    for parts in itertools.product(*(choices(*mark.args) for mark in marks)):
        arguments = {name: value for part in parts for name, value in part.items()}
        wanted = inspect.signature(test).parameters.keys()
        if "tmp_path" in wanted:
            arguments["tmp_path"] = Path(tempfile.mkdtemp(dir=_folder.name))
        if arguments.keys() == wanted:
            yield arguments


def run(test, arguments, seconds=SECONDS_FOR_EACH):
    """Returns the outcome, and the processor time that it took."""
    if (child := os.fork()) == 0:
        try:
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            run_strictly(test, arguments)
            # An exit would search for leaks, slowly, among threads that are still running.
            os.execvp("true", ["true"])
        except BaseException:
            traceback.print_exc()
        finally:
            os.execvp("false", ["false"])
    deadline = time.monotonic() + TIMEOUT
    while not (ended := os.wait4(child, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(child, signal.SIGKILL)
            return Outcome.HUNG, 0
        time.sleep(0.1)
    code, used = os.waitstatus_to_exitcode(ended[1]), ended[2].ru_utime + ended[2].ru_stime
    # The limit goes by clock ticks, which on a busy machine can stray far from the time used.
    if code in (-signal.SIGKILL, -signal.SIGXCPU) and used > seconds / 2:
        return Outcome.STOPPED, used
    if code < 0:
        print(f"It died of {signal.Signals(-code).name}.", flush=True)
    return {0: Outcome.PASSED, MEMCHECK_FOUND: Outcome.MEMORY_ERROR}.get(code, Outcome.FAILED), used


@isolated
def planted_use_after_free():
    with arena():
        x = torch.ones(100)
        address = x.data_ptr()
        release(x)
    ctypes.string_at(address, 400)


@isolated
def planted_failure():
    raise AssertionError("planted")


@isolated
def planted_endless_loop():
    while True:
        pass


def is_clean(outcomes):
    finished = outcomes.count(Outcome.PASSED)
    is_enough = finished >= max(1, LEAST_FINISHED_SHARE * len(outcomes))
    return is_enough and set(outcomes) <= {Outcome.PASSED, Outcome.STOPPED}


def run_all(tests):
    # Children inherit the code that Valgrind has translated, and so spend their time on the test.
    with arena():
        (torch.ones(4, requires_grad=True) + 1).sum().item()

    print("Three planted faults come first.", flush=True)
    planted = [run(it, {})[0] for it in (planted_use_after_free, planted_failure)]
    planted.append(run(planted_endless_loop, {}, seconds=1)[0])
    assert planted == [Outcome.MEMORY_ERROR, Outcome.FAILED, Outcome.STOPPED]
    assert not any(is_clean([*[Outcome.PASSED] * 9, outcome]) for outcome in planted)

    outcomes = []
    for test in tests:
        for arguments in cases(test):
            outcome, used = run(test, arguments)
            print(f"{test.__name__} {outcome.value} ({used:.0f} s).", flush=True)
            outcomes.append(outcome)
    print(f"{outcomes.count(Outcome.PASSED)} of {len(outcomes)} isolated tests finished.")
    assert is_clean(outcomes)
