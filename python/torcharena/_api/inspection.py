"""`snapshot()` and `why_alive()`."""

import dis
import sys
from types import FrameType

import torch

from .._loader.extension import native
from .._report.model import unseen_bytes
from .._report.report import Report
from .._report.snapshot import Snapshot


def snapshot() -> Report:
    """Returns a `Report` of every live tensor in the process, grouped by what holds it.

    `later - earlier` reports what was added between two snapshots. Neither keeps a tensor alive.
    """
    findings, storage_ids = native.census_of_process()
    devices = {"cpu"} | {it.device for it in findings if it.device.startswith("cuda:")}
    charged = {device: native.stats(device)["live_bytes"] for device in devices}
    return Snapshot.of_census((findings, storage_ids), unseen_bytes(charged, findings))


def why_alive(obj: torch.Tensor | torch.nn.Module) -> list[str]:
    """Returns the paths that hold a tensor or module, shortest first, such as `trainer.log[17]`.

    The variable that you pass is left out, but your other names for the object are listed.
    """
    if not issubclass(type(obj), torch.Tensor | torch.nn.Module):
        raise TypeError(f"why_alive() takes a tensor or a module, not {type(obj).__name__}")
    name = _variable_passed(sys._getframe(1))
    paths = native.paths_to(obj, [id(why_alive.__code__)], [])
    if name in paths:
        paths.remove(name)
    # The references that are accounted for: that variable, `obj`, and the argument below.
    if not paths and sys.getrefcount(obj) > bool(name) + 2:
        return ["<native code>"]
    return list(dict.fromkeys(paths))


def _variable_passed(caller: FrameType) -> str:
    """The last argument of the call that it is making. Empty unless that is a plain name."""
    skipped = ("PRECALL", "CALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN")
    done = [it for it in dis.get_instructions(caller.f_code) if it.offset <= caller.f_lasti]
    done = done[:-2] if done[-1].opname == "CALL_KW" else done
    last = next(it for it in reversed(done) if it.opname not in skipped)
    if not any(f"LOAD_{it}" in last.opname for it in ("FAST", "NAME", "GLOBAL", "DEREF")):
        return ""
    # One instruction may load two variables.
    return str(last.argval[-1] if isinstance(last.argval, tuple) else last.argval)
