"""Reports find this thread's leaks, and only those, while other threads change their graphs."""

import itertools
import warnings

import torch
from checks import WrongValue, check
from training import DEPTHS, Model

from torcharena import ArenaWarning, LeakError, LeakWarning, arena, leak_check

LEAKING_LOOP = "for _ in range(6):\n    with arena(): rows.append(torch.empty(2 << 20))"
FILE_NUMBERS, WARNED = itertools.count(), set()


def check_a_clean_block(random):
    model = Model(random.choice(DEPTHS))
    with leak_check():
        model().backward()


def check_a_leaking_block(random):
    rows, count = [], random.randrange(1, 5)
    try:
        with leak_check(stacks=random.random() < 0.5):
            rows.extend(torch.ones(1000) for _ in range(count))
    except LeakError as error:
        found = sum(group.count for group in error.report.leaks)
        check(found == count, f"{count} tensors leaked, but the report says:\n{error.report}")
    else:
        raise WrongValue("leak_check() missed a leak")


def alarm_the_leak_watch(random):
    # The watch warns once for a line, so each loop is in a file of its own.
    code = compile(LEAKING_LOOP, f"<loop {next(FILE_NUMBERS)}>", "exec")
    exec(code, {"arena": arena, "torch": torch, "rows": []})
    check(code.co_filename in WARNED, "the leak watch warns of a loop that leaks")
    WARNED.remove(code.co_filename)


def record_warnings():
    """For the whole process, since `catch_warnings` is not safe among threads."""

    def record(message, category, filename, *rest):
        if category is LeakWarning and filename.startswith("<loop"):
            WARNED.add(filename)
        elif issubclass(category, ArenaWarning):
            raise message
        else:
            show(message, category, filename, *rest)

    show, warnings.showwarning = warnings.showwarning, record
    warnings.simplefilter("always", ArenaWarning)
    # There, a backward pass on an executor is meant to run beside a full arena.
    warnings.filterwarnings("ignore", ".*another task or thread", ArenaWarning, r".*\bfitting$")


ACTIONS = [check_a_clean_block, check_a_leaking_block, alarm_the_leak_watch]
