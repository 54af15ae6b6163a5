"""Lends the extension the classes that it must recognise, and the callbacks."""

import atexit
import collections
import contextlib
import os
import site
import sysconfig
import tempfile
import types
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _callbacks
from .._callbacks.released import ReleasedTensor
from .._loader import checks
from .._loader.extension import native


@dataclass
class _Host:
    enabled: bool
    tensor: type
    tensor_base: type
    engine: type
    engine_caller: types.CodeType
    released_tensor: type
    module: type
    optimizer: type
    stateful: Sequence[type]
    script_object: type
    handle: type
    deque: type
    other_containers: Sequence[type]
    internal_paths: Sequence[str]
    library_paths: Sequence[str]
    callbacks: "native._Callbacks"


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
        _Host(
            enabled=checks.setting() != "off",
            tensor=torch.Tensor,
            tensor_base=torch._C.TensorBase,
            engine=torch._C._ImperativeEngine,
            engine_caller=torch.autograd.graph._engine_run_backward.__code__,
            released_tensor=ReleasedTensor,
            module=torch.nn.Module,
            optimizer=torch.optim.Optimizer,
            stateful=[
                torch.nn.Module,
                torch.optim.Optimizer,
                torch.optim.lr_scheduler.LRScheduler,
                torch.amp.GradScaler,
            ],
            script_object=torch.ScriptObject,
            handle=native.Handle,
            deque=collections.deque,
            other_containers=[types.SimpleNamespace, *views],
            internal_paths=[*_folders(here, plugin, torch_folder), contextlib.__file__],
            library_paths=[*_folders(*installed, sysconfig.get_path("stdlib")), *generated],
            callbacks=_callbacks,
        )
    )
    atexit.register(native.shut_down)
    os.register_at_fork(after_in_child=native.after_fork_in_child)
    # Torch sets its own allocation path up at the first use, and a fork just then hangs the child.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.empty(1, device="cpu")
