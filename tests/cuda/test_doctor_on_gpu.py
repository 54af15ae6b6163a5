"""`doctor --gpu` passes here, and each of its checks fails on a planted fault."""

import json

import pytest
import torch

from gpu import IS_DOUBLE, double, needs_double
from support import isolated, python, succeeds


def test_it_passes_and_claims_a_speed_only_on_a_real_gpu():
    text = succeeds(python("-m", "torcharena", "doctor", "--gpu"))
    assert text.count("passed: ") == 5 and "save_on_cpu" in text
    assert ("This is the test double" in text) == IS_DOUBLE == ("of plain" not in text)


def test_without_a_gpu_it_says_so():
    settings = {"CUDA_VISIBLE_DEVICES": "", "CUDA_DOUBLE_DEVICES": "0"}
    ended = python("-m", "torcharena", "doctor", "--gpu", "--json", **settings)
    assert ended.returncode == 1 and "no CUDA device" in json.loads(ended.stdout)["problems"][0]


@needs_double
def test_on_a_gpu_that_is_taken_it_says_what_it_needs():
    ended = python("-m", "torcharena", "doctor", "--gpu", CUDA_DOUBLE_OTHERS="900")
    assert ended.returncode == 1 and "need 1000 MiB free, and it has 124" in ended.stdout


@needs_double
def test_a_failed_check_is_named_and_the_others_still_run(tmp_path):
    fault = "import ctypes; ctypes.CDLL(None).cuda_double_set_waits_are_skipped(1)"
    (tmp_path / "fault.py").write_text(fault)
    ended = python(
        "-m", "torcharena", "doctor", "--gpu", "--json", "--import", "fault", cwd=tmp_path
    )
    checks = json.loads(ended.stdout)["gpu checks"]
    assert ended.returncode == 1 and checks["side streams"] == "failed"
    assert checks["limits"].startswith("passed")


def without(option):
    """Plants arenas that ignore it."""

    def plant(api):
        stock = api.arena
        api.arena = lambda **options: stock(**{**options, option: None})

    return plant


def hide_an_allocation(api):
    def empty(size, **options):
        with api.unscoped() if size == 512 else torch.enable_grad():
            return stock(size, **options)

    stock, torch.empty = torch.empty, empty


def skip_waits(api):
    double.cuda_double_set_waits_are_skipped(True)


def wait_in_a_capture(api):
    def empty(*sizes, **options):
        if torch.cuda.is_current_stream_capturing():
            double.cudaDeviceSynchronize()
        return stock(*sizes, **options)

    stock, torch.empty = torch.empty, empty


FAULTS = {
    "counts": (hide_an_allocation, "live bytes are torch's"),
    "limits": (without("limit"), "a limit refuses"),
    "side streams": (skip_waits, "the same bits"),
    "full card": (without("spill"), "spills when the card is full"),
    "graph capture": (wait_in_a_capture, "captur"),
}


@needs_double
@pytest.mark.parametrize("check", FAULTS)
@isolated
def test_each_check_fails_on_a_planted_fault(check):
    from torcharena._cli.gpu import checks

    assert FAULTS.keys() == checks.CHECKS.keys()
    plant, claim = FAULTS[check]
    plant(checks.api)
    with pytest.raises(RuntimeError, match=claim):
        checks.run(check)
