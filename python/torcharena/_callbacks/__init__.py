"""What the extension calls to build errors and warnings: `_Callbacks` in `_native.pyi`.

It may use `_errors` and all below that, and never the public API.
"""

import torch

from .._hooks.cuda_graphs import follow_cuda_graphs
from .._hooks.threads import cover_threads
from .calls import module_call
from .handles import closed_error, warn_unclosed
from .leaks import census_is_due, check_for_leaks, sigterm_has_arrived
from .native_modules import drop_native_state
from .refusals import advise_on_refusal
from .released import freed_graph_error, mark_dry_run, released_error, warn_dry_run_close
from .responses import responding_task
from .warn import warn_of_being_off, warn_once
from .watch import gpu_bytes, judge_watch

__all__ = [
    "advise_on_refusal",
    "census_is_due",
    "check_for_leaks",
    "closed_error",
    "cover_threads",
    "drop_native_state",
    "follow_cuda_graphs",
    "frame_callback",
    "freed_graph_error",
    "gpu_bytes",
    "gpu_count",
    "judge_watch",
    "mark_dry_run",
    "module_call",
    "released_error",
    "responding_task",
    "sigterm_has_arrived",
    "warn_dry_run_close",
    "warn_of_being_off",
    "warn_once",
    "warn_unclosed",
]

frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
gpu_count = torch.cuda.device_count
