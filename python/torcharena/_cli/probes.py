"""A probe for each hook, which shows that it works. A wrong adapter may crash their process."""

import contextlib
import ctypes
import importlib
import mmap
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch

from .._api import Budget, arena, is_released, keep, own, release, set_memory_limit
from .._errors import ArenaError, ArenaWarning, ReleasedError
from .._loader.extension import native

KIB, MIB = 1 << 10, 1 << 20


class NotTried(Exception):
    """This machine lacks what the probe needs."""


def expect(is_true: object, claim: str) -> None:
    if not is_true:
        raise RuntimeError(f"it is not true that {claim}")


def raises(kind: type[Exception], work: Callable[[], object]) -> bool:
    try:
        work()
    except kind:
        return True
    return False


def _allocators() -> bool:
    with arena(release="none") as block:
        held = torch.ones(KIB)
    return block.stats.live_bytes == held.nbytes


def _tensor_objects() -> bool:
    model, inputs = torch.nn.Linear(64, 64), torch.ones(8, 64)
    with arena(release="none") as block:
        output = keep(model(inputs))
    return block.stats.kept == 1 and torch.equal(output, model(inputs))


def _backward_passes() -> bool:
    """Autograd's layouts change most between versions, and freeing a graph reads them."""
    weight, stored = torch.ones(2, requires_grad=True), []
    older = weight * 2
    with arena(free_graphs=True):
        stored.append(older.exp().sin())
    (gradient,) = torch.autograd.grad(older.sum(), weight, retain_graph=True)
    is_freed = raises(ReleasedError, lambda: torch.autograd.grad(stored[0].sum(), weight))
    return is_freed and gradient.tolist() == [2, 2]


def _addresses() -> bool:
    with arena():
        plain, pointed_to = torch.ones(2), torch.ones(2)
        pointed_to.data_ptr()
    return is_released(plain) and not is_released(pointed_to)


def _refusals() -> bool:
    """Torch sets a tensor's sizes before it grows the storage, and the hook takes that back."""
    operand, result = torch.ones(64 * KIB), torch.ones(0)
    with contextlib.suppress(torch.OutOfMemoryError), arena(limit=KIB, release="none"):
        torch.add(operand, 1, out=result)
    return result.numel() == 0


def _threads() -> bool:
    held = []

    def allocate() -> None:
        held.append(torch.ones(KIB))

    with ThreadPoolExecutor(1) as executor, ThreadPool(1) as pool, Budget(None) as budget:
        executor.submit(allocate).result()
        pool.apply(allocate)
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
    return budget.stats.live_bytes == 3 * held[0].nbytes


def _tensor_methods() -> bool:
    during: list[int] = []

    def release_it(value: float) -> float:
        release(tensor)
        during.append(block.stats.live_bytes)
        return value

    with arena(release="none") as block:
        tensor = torch.ones(1)
    tensor.apply_(release_it)
    return during == [4] and block.stats.live_bytes == 0


def _cuda_graphs() -> bool:
    if not torch.cuda.is_available():
        raise NotTried("there is no GPU")
    graph = torch.cuda.CUDAGraph()
    with arena():
        static = torch.empty(2, device="cuda")
        with torch.cuda.graph(graph):
            static.zero_()
    return not is_released(static)


def _saved_tensors() -> bool:
    if not torch.cuda.is_available():
        with arena(limit={"cuda": KIB}, spill=True):
            raise NotTried("there is no GPU")
    return _spills_with_the_same_gradient("cuda")


def _paging() -> bool:
    return _spills_with_the_same_gradient("cpu")


def _spills_with_the_same_gradient(device: str) -> bool:
    weight = torch.ones(64 * KIB, requires_grad=True, device=device)

    def gradient() -> torch.Tensor:
        result: torch.Tensor = weight
        for _ in range(16):
            result = result.sin()
        return torch.autograd.grad(result.sum(), weight)[0].cpu()

    limit = {device: 8 * weight.nbytes}
    with tempfile.TemporaryDirectory() as folder, arena(limit=limit, spill=folder):
        spilled = keep(gradient())
    return torch.equal(spilled, gradient())


def _other_memory() -> bool:
    """Tensors fill the room, and must have left by the time that `malloc` returns."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    set_memory_limit(pages * mmap.PAGESIZE * 51 // 50 + 64 * MIB)
    try:
        held = [torch.ones(MIB, dtype=torch.uint8) for _ in range(40)]
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(48 * MIB)))
        return native.paging()["moved_bytes"] > 0 and all(it.all() for it in held)
    finally:
        set_memory_limit(None)


def _released_tensors() -> bool:
    with own(torch.nn.Linear(2, 2)) as model:
        weight = model.weight
    with torch._C.DisableTorchFunction():
        return raises(ReleasedError, lambda: torch.add(weight, 1))


def _operators() -> bool:
    with arena(dry_run=True):
        local = torch.ones(2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.add(local, 1)
    return any(warning.category is ArenaWarning for warning in caught)


def _modules() -> bool:
    models = []
    for _ in range(2):
        with arena(release="all"):
            models.append(torch.nn.Linear(2, 2))
    return not any(is_released(model.weight) for model in models)


def _under_run(program: str) -> subprocess.CompletedProcess[bytes]:
    command = [sys.executable, "-m", "torcharena", "run", "-c", program]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)


def _imports() -> bool:
    native.start_gauges(True)
    importlib.import_module("pydoc_data.topics")
    return native.imported_bytes() > 0


def _arrays() -> bool:
    if "numpy" not in sys.modules:
        raise NotTried("NumPy is not installed")
    ended = _under_run("import torch, numpy; numpy.ones(1 << 20)")
    return b"8.0 MiB  <string>:1" in ended.stderr


def _exit() -> bool:
    ended = _under_run("import sys, torch; held = torch.ones(2); sys.exit(7)")
    return ended.returncode == 7 and b"the memory of" in ended.stderr


# By the names in the extension's list of hooks, each with what it shows.
PROBES = {
    "allocators": (_allocators, "an arena counts a tensor's bytes"),
    "tensor objects": (_tensor_objects, "an arena knows its tensors, and changes no result"),
    "backward passes": (_backward_passes, "backward through a freed graph raises, and no other"),
    "addresses": (_addresses, "a local is released unless its address was taken"),
    "refusals": (_refusals, "a refused `out=` keeps its shape"),
    "threads": (_threads, "a budget counts what its threads and jobs allocate"),
    "tensor methods": (_tensor_methods, "a release waits for the tensor's running method"),
    "CUDA graphs": (_cuda_graphs, "a tensor that a CUDA graph uses is not released"),
    "saved tensors": (_saved_tensors, "a step that spills from a GPU gives the same gradient"),
    "paging": (_paging, "a step that spills to a file gives the same gradient"),
    "other memory": (_other_memory, "tensors make way for a large `malloc`"),
    "imports": (_imports, "importing a library is seen to take memory"),
    "arrays": (_arrays, "run gives a NumPy array its line"),
    "released tensors": (_released_tensors, "torch refuses a released tensor"),
    "operators": (_operators, "a dry run warns of an operator's use of a local"),
    "modules": (_modules, 'release="all" spares the weights of a new module'),
    "exit": (_exit, "run reports, and keeps the program's exit code"),
}


def check(hook: str) -> None:
    probe, claim = PROBES[hook]
    expect(probe(), claim)


def try_adapter() -> None:
    """Raises if a new adapter gives a wrong result. It needs no GPU, folder or other process."""
    for hook in "allocators", "tensor objects", "backward passes", "refusals", "released tensors":
        # A hook that cannot be installed stops only the features that need it.
        with contextlib.suppress(ArenaError):
            check(hook)
