import pytest
import torch

from gpu import IS_DOUBLE

if not torch.cuda.is_available():
    raise pytest.UsageError("torch finds no CUDA. Run these tests with `make test-cuda`.")


def pytest_report_header():
    return "CUDA: " + ("the test double" if IS_DOUBLE else torch.cuda.get_device_name())
