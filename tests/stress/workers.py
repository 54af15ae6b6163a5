"""The threads that pick actions, and the checks at the end."""

import gc
import random
import re
import sys
import threading
import time
import traceback
import warnings

import fitting
import limits
import process
import releases
import reports
import serving
import torch
import training
from checks import WrongValue

import handles
import torcharena

ACTIONS = [
    action
    for module in (training, releases, handles, reports, limits, serving, fitting, process)
    for action in module.ACTIONS
]


def describe(error):
    if isinstance(error, WrongValue):
        cause = "wrong value"
    elif isinstance(error, torch.OutOfMemoryError):
        cause = "false out-of-memory"
    else:
        cause = "unexpected exception"
    return f"{cause}:\n{''.join(traceback.format_exception(error))}"


class Worker(threading.Thread):
    def __init__(self, actions, seed, stop):
        super().__init__(daemon=True)
        self.random, self.stop = random.Random(seed), stop
        self.counts = dict.fromkeys(actions, 0)

    def run(self):
        actions = list(self.counts)
        deck = self.random.sample(actions, len(actions))  # so that a short run has every action
        # A report walks the whole heap, and would otherwise take nearly all of the time.
        weights = [1 if it in reports.ACTIONS else 10 for it in actions]
        while not self.stop.is_set():
            deck = deck or self.random.choices(actions, weights, k=100)
            action = deck.pop()
            action(self.random)
            self.counts[action] += 1

    def progress(self):
        return sum(self.counts.values())


def leftovers():
    gc.collect()
    stats = torcharena.stats()
    if stats.live_bytes or stats.live_tensors:
        return f"still live at the end: {stats.live_bytes} bytes, {stats.live_tensors} tensors"
    return None


def run(options, tell):
    """Tells None whenever all threads have moved on, then the counts or the cause of a failure."""
    telling = threading.Lock()

    def send(message):
        with telling:
            tell(message)

    threading.excepthook = sys.unraisablehook = lambda it: send(describe(it.exc_value))
    reports.record_warnings()
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    torch.set_num_threads(1)  # the same bits each time, and OpenMP does not survive a fork
    sys.setswitchinterval(1e-4)
    training.compute_expected()
    process.warm_up()
    gc.freeze()  # so that a collection costs what the actions made, and not what torch imported

    stop = threading.Event()
    if not (actions := [it for it in ACTIONS if re.search(options.only, it.__name__)]):
        return send(f"no action matches {options.only!r}")
    workers = [Worker(actions, f"{options.seed}/{it}", stop) for it in range(options.threads)]
    for worker in workers:
        worker.start()
    end, seen = time.monotonic() + options.seconds, [-1] * len(workers)
    while any(worker.is_alive() for worker in workers):
        time.sleep(0.1)
        if time.monotonic() > end:
            stop.set()
        now = [worker.progress() for worker in workers]
        if all(a > b or not it.is_alive() for it, a, b in zip(workers, now, seen, strict=True)):
            seen = now
            send(None)
    counts = {action.__name__: sum(it.counts[action] for it in workers) for action in actions}
    send(leftovers() or counts)
