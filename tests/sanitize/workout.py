"""The Python tests that are quick enough for Memcheck, called without pytest's own machinery."""

import inspect
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import forked
import test_beside_backward
import test_block_end
import test_concurrency
import test_forced_release
import test_free_graphs
import test_handles
import test_limits
import test_released
import test_reports
import test_wrappers

MODULES = [test_block_end, test_concurrency, test_free_graphs, test_handles]
MODULES += [test_limits, test_released, test_reports, test_wrappers]
MODULES += [test_beside_backward, test_forced_release]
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


# These come first, since they expect a process in which no test has left anything.
forked.run_all(tests(having="@isolated", lacking=DISTURBED))

in_process = list(tests(lacking=("@isolated", "parametrize")))
for test in in_process:
    test()
assert len(in_process) > 50
print(f"{len(in_process)} more Python tests ran under Memcheck.")
