"""Lends the extension the classes that it must recognise, and the callbacks."""

import atexit
import collections
import contextlib
import io
import os
import site
import sysconfig
import types

import torch
import torch.nn.attention

from .. import _callbacks
from .._callbacks.released import ReleasedTensor
from .._loader import checks
from .._loader.extension import native
from .blocks import arena, unscoped
from .budget import Budget

# After one of these, a name that its body assigns is known to have been assigned.
_NEVER_SUPPRESSING: list[object] = [
    *(arena, unscoped, Budget, io.open, contextlib.nullcontext),
    *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode),
    *(torch.autocast, torch.cpu.amp.autocast, torch.cuda.amp.autocast),  # type: ignore[attr-defined]
    *(torch.device, torch.cuda.device, torch.cuda.stream, torch.random.fork_rng),
    *(torch.autograd.detect_anomaly, torch.nn.attention.sdpa_kernel),
    *(torch.autograd.graph.save_on_cpu, torch.autograd.graph.saved_tensors_hooks),
    *(torch.profiler.profile, torch.profiler.record_function),
]


def _folders(*paths: str) -> list[str]:
    return [os.path.join(path, "") for path in paths]


def connect() -> None:
    here, torch_folder = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__)
    plugin = os.path.join(os.path.dirname(here), "pytest_torcharena")
    installed = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(torch_folder)]
    views = [type({}.keys()), type({}.values()), type({}.items())]
    callbacks: native._Callbacks = _callbacks
    native.connect(
        types.SimpleNamespace(
            enabled=checks.setting() != "off",
            tensor=torch.Tensor,
            tensor_base=torch._C.TensorBase,
            storage=torch._C.StorageBase,
            engine_caller=torch.autograd.graph._engine_run_backward.__code__,
            released_tensor=ReleasedTensor,
            parameter=torch.nn.Parameter,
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
            other_containers=[types.SimpleNamespace, torch.TypedStorage, *views],
            never_suppressing=_NEVER_SUPPRESSING,
            internal_paths=[
                *_folders(here, plugin, torch_folder),
                contextlib.__file__,
                "<eval_with_key>",
            ],
            library_paths=[*_folders(*installed, sysconfig.get_path("stdlib")), "<frozen "],
            callbacks=callbacks,
        )
    )
    atexit.register(native.shut_down)
    os.register_at_fork(after_in_child=native.after_fork_in_child)
    # Torch sets its own allocation path up at the first use, and a fork just then hangs the child.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        torch.empty(1, device="cpu")
