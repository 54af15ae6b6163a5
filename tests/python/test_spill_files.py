"""How a loop that spills uses its files, and the page cache."""

import contextlib
import fcntl
import functools
import os
import re
import resource
import time
from pathlib import Path

import pytest
import torch
from spilling import LIMIT, chain, gradients, open_files, train

from support import MIB, isolated, same_bits
from torcharena import arena, trim


def drop_from_page_cache(file):
    os.fdatasync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)


def large_loss(x):
    return functools.reduce(lambda y, _: y.tanh(), range(14), x).sum()


def large_leaf():
    """No stripe or page divides its size."""
    return torch.randn(2 * MIB + 333, requires_grad=True)


def huge_bytes():
    totals = Path("/proc/self/smaps_rollup").read_text()
    return int(re.search(r"AnonHugePages: +(\d+)", totals)[1]) << 10


@isolated
def test_a_loop_reuses_a_large_file_until_a_pass_fails_or_none_follows(tmp_path):
    x = large_leaf()

    def step(fails):
        with arena(limit="41MiB", spill=tmp_path):
            loss = large_loss(x)
            1 / 0 if fails else loss.backward()

    def files_after(error=False):
        with contextlib.suppress(ZeroDivisionError):
            step(error)
        return open_files(tmp_path)

    first, second, third = (files_after() for _ in range(3))
    assert not first and second and third == second
    if (child := os.fork()) == 0:
        os._exit(len(open_files(tmp_path)))
    assert os.waitpid(child, 0)[1] == 0
    while open_files(tmp_path):
        time.sleep(0.1)
    assert files_after() and not files_after(error=True)


def test_a_line_whose_file_left_the_page_cache_bypasses_it_from_then_on(tmp_path):
    (model, x), were_direct = chain(), []
    expected = train(model, x)
    for drops in False, True, False:
        with arena(limit=LIMIT, spill=tmp_path):
            loss = model(x).square().mean()
            (file,) = open_files(tmp_path)
            were_direct.append(bool(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT))
            before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
            if drops:
                drop_from_page_cache(file)
            loss.backward()
        assert same_bits(gradients(model), expected)
        if drops and resource.getrusage(resource.RUSAGE_SELF).ru_inblock == before:
            pytest.skip("this file system reads from no device")
    assert were_direct == [False, False, True]


@isolated
def test_a_large_loop_that_has_every_core_writes_a_file_on_each_and_survives_a_full_disk(tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    x, (_, most), counts = large_leaf(), resource.getrlimit(resource.RLIMIT_FSIZE), []
    expected = torch.autograd.grad(large_loss(x), x)
    for is_full in False, False, True, False:
        with arena(limit="41MiB", spill=tmp_path):
            if is_full:
                resource.setrlimit(resource.RLIMIT_FSIZE, (9 * MIB, most))
                with pytest.raises(torch.OutOfMemoryError, match="File too large"):
                    large_loss(x)
                resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
            loss = large_loss(x)
            counts.append(len(open_files(tmp_path)))
            assert same_bits(torch.autograd.grad(loss, x), expected)
    assert counts == [1] + [len(cores)] * 3


@isolated
def test_huge_pages_for_a_device_keep_their_values_and_go_with_trim(tmp_path):
    """The third pass bypasses the page cache. The kernel is free to refuse it huge pages."""
    x = large_leaf()
    expected, before = torch.autograd.grad(large_loss(x), x), huge_bytes()
    for _ in range(3):
        with arena(limit="41MiB", spill=tmp_path):
            loss = large_loss(x)
            for file in open_files(tmp_path):
                drop_from_page_cache(file)
            assert same_bits(torch.autograd.grad(loss, x), expected)
    trim()
    assert huge_bytes() - before < 4 * MIB


@isolated
def test_a_process_that_can_open_no_more_files_is_told_so(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(OSError, match="Too many open files"):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            arena(limit=LIMIT, spill=tmp_path)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
