"""Runs `@isolated` tests under Memcheck, each in a fork of one process that has imported torch.

Their long loops would take hours here, so the tests share a fixed amount of processor time. One
that uses up its share is stopped. An assertion, a crash, a hang or a Memcheck error fails the run.
"""

import ctypes
import enum
import inspect
import itertools
import os
import resource
import signal
import time
import traceback

import torch

from support import TIMEOUT, isolated, run_strictly
from torcharena import arena

SECONDS_FOR_ALL = 170
MEMCHECK_FOUND = 99  # as in run.sh


class Outcome(enum.Enum):
    PASSED = "passed"
    STOPPED = "had no fault when its time ran out"
    MEMORY_ERROR = "made a memory error"
    FAILED = "failed"
    HUNG = "hung"


def cases(test):
    """The arguments for each case. A test that needs one of pytest's fixtures has none."""

    def choices(names, rows):
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        return [dict(zip(names, row if len(names) > 1 else [row], strict=True)) for row in rows]

    marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
    for parts in itertools.product(*(choices(*mark.args) for mark in marks)):
        arguments = {name: value for part in parts for name, value in part.items()}
        if arguments.keys() == inspect.signature(test).parameters.keys():
            yield arguments


def run(test, arguments, seconds):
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
    ctypes.string_at(address, 400)


@isolated
def planted_failure():
    raise AssertionError("planted")


def run_all(tests):
    # Children inherit the code that Valgrind has translated, and so spend their time on the test.
    with arena():
        (torch.ones(4, requires_grad=True) + 1).sum().item()

    print("Two planted faults come first.", flush=True)
    assert run(planted_use_after_free, {}, SECONDS_FOR_ALL)[0] is Outcome.MEMORY_ERROR
    assert run(planted_failure, {}, SECONDS_FOR_ALL)[0] is Outcome.FAILED

    queue = [(test, arguments) for test in tests for arguments in cases(test)]
    seconds, outcomes = SECONDS_FOR_ALL, []
    for index, (test, arguments) in enumerate(queue):
        outcome, used = run(test, arguments, max(1, int(seconds / (len(queue) - index))))
        print(f"{test.__name__} {outcome.value} ({used:.0f} s).", flush=True)
        seconds -= used
        outcomes.append(outcome)
    assert Outcome.PASSED in outcomes and set(outcomes) <= {Outcome.PASSED, Outcome.STOPPED}
