"""What the CUDA tests share. They run on a GPU, or on the double, whose kernels compute nothing."""

import contextlib
import ctypes
import gc

import pytest
import torch

from support import MIB

double = ctypes.CDLL(None)
IS_DOUBLE = hasattr(double, "cuda_double_calls")
# The double has no cuDNN.
torch.backends.cudnn.enabled = not IS_DOUBLE

needs_values = pytest.mark.skipif(IS_DOUBLE, reason="the double's kernels compute nothing")
needs_double = pytest.mark.skipif(not IS_DOUBLE, reason="it looks inside the double")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU")


def on_gpu(mebibytes, device="cuda:0"):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device=device)


def requested(device=0):
    """Torch's own record of each live block's `requested_bytes`, rounded up to 512."""
    segments = [it for it in torch.cuda.memory_snapshot() if it["device"] == device]
    blocks = [block for it in segments for block in it["blocks"]]
    sizes = [it["requested_size"] for it in blocks if it["state"] == "active_allocated"]
    assert sum(sizes) == torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)
    return sum(-(-size // 512) * 512 for size in sizes)


def settle():
    """Frees what earlier tests left, which would otherwise go in the middle of this one."""
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def card_with_room(mebibytes):
    settle()
    segments = [it for it in torch.cuda.memory_snapshot() if it["device"] == it["stream"] == 0]
    blocks = [block for it in segments if it["segment_type"] == "large" for block in it["blocks"]]
    gaps = sorted(it["size"] for it in blocks if it["state"] == "inactive" and it["size"] > MIB)
    ballast = [on_gpu(size / MIB) for size in gaps]
    ballast.append(on_gpu(torch.cuda.mem_get_info()[0] // (2 * MIB) * 2 - mebibytes))
    try:
        yield
    finally:
        del ballast
        settle()
