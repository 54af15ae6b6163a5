"""`set_memory_limit()`."""

import gc
import os

import torch

from .. import _job
from .._callbacks.warn import warn_of_being_off
from .._loader import checks
from .._loader.extension import native


def set_memory_limit(
    size: int | str | None, *, folder: str | os.PathLike[str] | None = None
) -> int | None:
    """Keeps this program and its child processes under a figure for resident memory.

    When they would pass it, the CPU tensors that are needed last move to a file. A GPU that fills
    up spills its activations. Results do not change. You can call it again, and after you have
    made tensors.

    Args:
        size: Bytes, or text such as `"2GiB"`. `"80%"` is that share of what the container or the
            machine allows, and `"auto"` is 90%. `None` lifts the limit.
        folder: Where the file goes. By default, a temporary folder that is on a disk.

    Returns:
        The limit in bytes.

    Raises:
        ValueError: If what cannot move takes more than that already. The former limit stays.
    """
    limit, path = native.memory_settings(size, folder)
    if limit is None and not native.paging()["limit_bytes"]:
        return None
    if checks.setting() == "off":
        warn_of_being_off("memory limit", native.user_line())
        return limit
    job = native.join_job(_job.inherited())
    before = native.configure_job(limit, path)
    try:
        _enforce()
    except BaseException:
        native.configure_job(*before)
        raise
    _job.pass_on(job if limit else None)
    return limit


def join(job: str, is_root: bool) -> None:
    """For a process that has just imported torch, in a job that has a limit."""
    if checks.setting() == "off":
        return
    native.join_job(job)
    if is_root:
        _enforce()


def _enforce() -> None:
    tensors = [it for it in gc.get_objects() if issubclass(type(it), torch.Tensor)]
    native.enforce_memory_limit(tensors)
