"""Lends the extension the classes that it must recognise, and the functions that word its news."""

import atexit
import collections
import contextlib
import os
import site
import sysconfig
import tempfile
import types

import torch

from .. import _lines
from .._api import handles as _handles
from .._api import leaks as _leak_check
from .._loader import checks
from .._loader.extension import native
from . import dry_run, released

presenter = types.SimpleNamespace(
    closed_error=_handles.closed_error,
    frame_callback=torch._C._dynamo.eval_frame.get_eval_frame_callback,
    freed_graph_error=released.freed_graph_error,
    rehearse_release=dry_run.rehearse_release,
    released_error=released.released_error,
    take_census=None,  # `torcharena run` sets it
    warn_leak=_leak_check.warn_leak,
    warn_once=_lines.warn_once,
    warn_rehearsed_close=dry_run.warn_rehearsed_close,
    warn_unclosed=_handles.warn_unclosed,
)


def _folders(*paths: str) -> list[str]:
    return [os.path.join(path, "") for path in paths]


def connect() -> None:
    here, torch_folder = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__)
    plugin = os.path.join(os.path.dirname(here), "pytest_torcharena")
    installed = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(torch_folder)]
    generated = [
        "<frozen ",
        "<eval_with_key>",
        os.path.join(tempfile.tempdir or "/tmp", "torchinductor_"),
    ]
    views = [type({}.keys()), type({}.values()), type({}.items())]
    native.connect(
        types.SimpleNamespace(
            enabled=checks.setting() != "off",
            tensor=torch.Tensor,
            released_tensor=released.ReleasedTensor,
            module=torch.nn.Module,
            optimizer=torch.optim.Optimizer,
            stateful=[
                torch.nn.Module,
                torch.optim.Optimizer,
                torch.optim.lr_scheduler.LRScheduler,
                torch.amp.GradScaler,
            ],
            deque=collections.deque,
            other_containers=[types.SimpleNamespace, *views],
            internal_paths=[*_folders(here, plugin, torch_folder), contextlib.__file__],
            library_paths=[*_folders(*installed, sysconfig.get_path("stdlib")), *generated],
            presenter=presenter,
        )
    )
    atexit.register(native.shut_down)
