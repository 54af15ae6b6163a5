"""The Python tests that are quick enough for Memcheck, called without pytest's own machinery."""

import inspect
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import forked
import spilling
import test_beside_backward
import test_block_end
import test_concurrency
import test_forced_release
import test_free_graphs
import test_handles
import test_limits
import test_refusals
import test_released
import test_reports
import test_spill
import test_spill_saved_tensors
import test_started_work
import test_wrappers
import torch

import support

MODULES = [test_block_end, test_concurrency, test_free_graphs, test_handles]
MODULES += [test_limits, test_released, test_reports, test_wrappers]
MODULES += [test_beside_backward, test_forced_release, test_refusals]
MODULES += [test_spill, test_spill_saved_tensors, test_started_work]
# Making an optimizer imports Dynamo, which takes many minutes here.
TOO_SLOW = ("optim", "trained(", "testing._internal", "@given", "checkpoint(")
# Valgrind changes what is resident, delays signals, and reports other threads' memory as lost
# when the child of a fork exits.
DISTURBED = ("resident(", "setitimer", "os.fork", "os.setuid", "greenlet")


def tests(having="", lacking=()):
    for module in MODULES:
        for name, test in vars(module).items():
            if name.startswith("test_"):
                source = inspect.getsource(test)
                if having in source and not any(it in source for it in (*TOO_SLOW, *lacking)):
                    yield test


support.slowdown = 50
# The same bytes, with far less arithmetic.
spilling.ROWS, spilling.WIDTH, spilling.ACTIVATION = 1 << 16, 4, torch.nn.ReLU

# These come first, since they expect a process in which no test has left anything.
forked.run_all(tests(having="@isolated", lacking=DISTURBED))

# Memcheck does not follow a test into a subprocess.
finished = Counter()
for test in tests(lacking=("@isolated", "parametrize", "python(", *DISTURBED)):
    for arguments in forked.cases(test):
        test(**arguments)
        finished[test.__module__] += 1
about_spilling = finished["test_spill"] + finished["test_spill_saved_tensors"]
assert finished.total() > 50 and about_spilling > 10
print(f"{finished.total()} more tests finished, {about_spilling} of them about spilling.")
