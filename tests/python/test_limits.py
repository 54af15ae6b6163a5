"""`limit=`."""

import sys
import threading

import pytest
import torch
from torch import nn

from support import MIB, isolated, mebibytes, place
from torcharena import arena, keep


def test_the_error_has_the_request_the_limit_and_the_largest_lines():
    with pytest.raises(torch.OutOfMemoryError) as caught, arena("step", limit="4MiB") as block:
        small = mebibytes(1).view(-1)
        large = torch.ones(MIB // 2)
        with arena():
            torch.empty(MIB // 2)
    heading, first, second = str(caught.value).splitlines()
    assert type(caught.value) is torch.OutOfMemoryError and block.stats.peak_bytes == 3 * MIB
    for part in (
        '"step"',
        " out of memory.",
        "allocate 2.0 MiB",
        "3.0 MiB in use",
        "limit is 4.0 MiB",
    ):
        assert part in heading
    this = test_the_error_has_the_request_the_limit_and_the_largest_lines
    assert first.startswith("  2.0 MiB in 1 tensor") and first.endswith(place(this, "large ="))
    assert second.endswith(place(mebibytes, "return"))


@pytest.mark.parametrize(
    ("limit", "size"), [(1000, 1000), (1e3, 1000), ("1 kb", 1000), ("1KiB", 1024), ("1.5K", 1536)]
)
def test_a_limit_is_exact(limit, size):
    with arena(limit=limit):
        fits = torch.empty(size, dtype=torch.uint8)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1, dtype=torch.uint8)


def test_a_limit_sees_activations_gradients_and_what_children_left():
    weight, left = mebibytes(1).requires_grad_(), []
    with arena(limit="1.5MiB"):
        with pytest.raises(torch.OutOfMemoryError):
            weight.exp().sum().backward()
        with arena():
            left.append(mebibytes(1))
        with pytest.raises(torch.OutOfMemoryError):
            mebibytes(1)
        keep(left)
        with pytest.raises(torch.OutOfMemoryError):
            mebibytes(1)
        left.clear()
        assert mebibytes(1).numel()


@pytest.mark.parametrize(
    "model", [nn.Linear(256, 256), nn.Conv1d(1, 64, 1)], ids=["linear", "conv"]
)
def test_halving_and_retrying_inside_except_ends_at_the_largest_batch_that_fits(model):
    def forward(batch):
        hidden = model(torch.ones(batch, 1, 256))
        return hidden.tanh().sum().item()

    def peak(batch):
        with arena() as block:
            forward(batch)
        return block.stats.peak_bytes

    def attempt(batch):
        try:
            with arena():
                forward(batch)
            return batch
        except torch.OutOfMemoryError:
            return attempt(batch // 2)

    with arena(limit=peak(64)):
        assert attempt(2048) == 64


def test_a_refusal_in_backward_names_the_largest_lines_too():
    weight = mebibytes(1).requires_grad_()
    with pytest.raises(torch.OutOfMemoryError, match="largest live lines"), arena(limit="1.5MiB"):
        output = weight.exp()
        output.sum().backward()


@isolated
def test_a_refusal_under_one_of_torchs_locks_does_not_wait_for_the_gil():
    def read_state():
        while not done:
            torch.get_rng_state()  # takes the generator's lock, with the GIL held

    sys.setswitchinterval(1e-5)
    weights, done = torch.ones(1, 1 << 16), []
    thread = threading.Thread(target=read_state, daemon=True)
    thread.start()
    for _ in range(300):
        with pytest.raises(torch.OutOfMemoryError, match='"step"'), arena("step", limit="64KiB"):
            torch.multinomial(weights, 4, replacement=True)
    done.append(True), thread.join()


@pytest.mark.parametrize("key", ["cpu", torch.device("cpu")])
def test_a_mapping_limits_the_devices_that_it_names_and_ignores_absent_ones(key):
    with arena(limit={key: "1MiB", "cuda": 1, "cuda:5": None}) as block:
        torch.empty(1 << 18)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 19)
    assert block.stats_on("cpu") == block.stats and block.stats_on("cuda:5").peak_bytes == 0
    with arena(limit={"cuda": 1}):
        torch.empty(1 << 19)


@pytest.mark.parametrize(
    ("limit", "error", "cause"),
    [
        ({"gpu": 1}, ValueError, "'gpu' is not a device"),
        ({"cuda:+1": 1}, ValueError, "not a device"),
        ({torch.device("mps"): 1}, ValueError, "mps"),
        ({0: 1}, TypeError, "device"),
        ({"cpu": 1, torch.device("cpu"): 2}, ValueError, "twice"),
        ({"cuda": "lots"}, ValueError, r"limit\['cuda'\]='lots'"),
        (0.8, ValueError, "share"),
    ],
)
def test_a_bad_mapping_or_share_names_its_cause(limit, error, cause):
    with pytest.raises(error, match=cause):
        arena(limit=limit)


def test_a_computed_limit_is_rounded_down():
    with arena(limit=0.8 * 5001), pytest.raises(torch.OutOfMemoryError, match="4001 bytes"):
        torch.empty(4000, dtype=torch.uint8)
        torch.empty(4001, dtype=torch.uint8)


@pytest.mark.parametrize("size", ["2GiB", "512M", "1.5 g", "64kb", "100 bytes"])
def test_a_size_in_the_place_of_the_name_is_an_error(size):
    with pytest.raises(ValueError, match=f'limit="{size}"'):
        arena(size)
    arena("7B"), arena("opt 125M"), arena("2"), arena(size, limit=size)
