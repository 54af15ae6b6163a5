"""The test double of CUDA, if this process runs on it. Its copies work, and its kernels do not."""

import ctypes

_process = ctypes.CDLL(None)
IS_DOUBLE = hasattr(_process, "cuda_double_calls")


def put_work_off() -> None:
    """It does its work at once otherwise, which would hide every missing wait."""
    if IS_DOUBLE:
        _process.cuda_double_set_lazy(True)
