"""`snapshot()` and `why_alive()`."""

import inspect
import sys

import torch

from .._loader.extension import native
from .._report.model import unseen_bytes
from .._report.report import Report
from .._report.snapshot import Snapshot


def snapshot() -> Report:
    """A report of every live tensor in the process, by holder. It keeps none of them alive.

    `later - earlier` is a report of what was added between two snapshots.
    """
    findings, storage_ids = native.census_of_process()
    devices = {"cpu"} | {it.device for it in findings if it.device.startswith("cuda:")}
    charged = {device: native.stats(device)["live_bytes"] for device in devices}
    return Snapshot.of_census((findings, storage_ids), unseen_bytes(charged, findings))


def why_alive(obj: torch.Tensor | torch.nn.Module) -> list[str]:
    """The paths that hold a tensor or a module, shortest first, such as `trainer.history[17]`.

    The caller's own names for it are left out.
    """
    if not issubclass(type(obj), torch.Tensor | torch.nn.Module):
        raise TypeError(f"why_alive() takes a tensor or a module, not {type(obj).__name__}")
    caller = sys._getframe(1)
    code, namespaces = caller.f_code, [caller.f_globals]
    if code.co_flags & inspect.CO_OPTIMIZED:
        names = list(code.co_names)
    else:
        namespaces.append(caller.f_locals)
        names = [name for it in namespaces for name, value in it.items() if value is obj]
    own = [(id(namespace), name) for namespace in namespaces for name in names]
    return native.paths_to(obj, [id(why_alive.__code__), id(code)], own)
