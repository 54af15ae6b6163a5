"""The Python tests that are quick enough for Memcheck, called without pytest's own machinery."""

import inspect
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import test_block_end
import test_concurrency
import test_free_graphs
import test_handles
import test_limits
import test_released
import test_reports
import test_wrappers

MODULES = [test_block_end, test_concurrency, test_free_graphs, test_handles]
MODULES += [test_limits, test_released, test_reports, test_wrappers]
# Making an optimizer imports Dynamo, which takes many minutes here.
TOO_SLOW = ("optim", "trained(", "testing._internal", "@isolated", "@given", "parametrize")

count = 0
for module in MODULES:
    for name, test in vars(module).items():
        if name.startswith("test_") and not any(it in inspect.getsource(test) for it in TOO_SLOW):
            test()
            count += 1
assert count > 50
print(f"{count} Python tests ran under Memcheck.")
