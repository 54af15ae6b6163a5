"""What the extension calls to build errors and warnings: `_Callbacks` in `_native.pyi`.

It may use `_errors` and all below that, and never the public API.
"""

import torch

from .calls import module_call
from .dry_run import mark_dry_run, warn_dry_run_close
from .executors import watch_executors
from .handles import closed_error, warn_unclosed
from .leaks import census_is_due, check_for_leaks
from .native_modules import drop_native_state
from .released import freed_graph_error, released_error
from .warn import warn_once
from .watch import gpu_bytes, judge_watch

__all__ = [
    "census_is_due",
    "check_for_leaks",
    "closed_error",
    "drop_native_state",
    "frame_callback",
    "freed_graph_error",
    "gpu_bytes",
    "judge_watch",
    "mark_dry_run",
    "module_call",
    "released_error",
    "warn_dry_run_close",
    "warn_once",
    "warn_unclosed",
    "watch_executors",
]

frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
