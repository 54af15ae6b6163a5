import pytest
import torch

from gpu import IS_DOUBLE, double

if not torch.cuda.is_available():
    raise pytest.UsageError("torch finds no CUDA. Run these tests with `make test-cuda`.")


def pytest_report_header():
    return "CUDA: " + ("the test double" if IS_DOUBLE else torch.cuda.get_device_name())


@pytest.fixture
def late_work():
    """The double does each piece of work as late as CUDA allows."""
    if IS_DOUBLE:
        double.cuda_double_set_lazy(True)
    yield
    if IS_DOUBLE:
        double.cuda_double_set_lazy(False)
