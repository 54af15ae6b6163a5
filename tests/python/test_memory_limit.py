"""A memory limit keeps a whole job under a figure, with the bits that it gives without one."""

import json
import os
import re
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from outside import measured
from spilling import has_no_file, open_files

from support import MIB, isolated, mebibytes, program, python, resident, succeeds
from torcharena import arena, set_memory_limit, trim
from torcharena._native import paging

JOBS = Path(__file__).with_name("jobs.py")
RUN = "-m", "torcharena", "run"


def imports_of(result):
    return int(re.search(r"^imports (\d+)", result.stderr, re.MULTILINE)[1])


def limit_to(room, folder=None):
    """That much above what the process has now, and the margin."""
    mebibytes(1).sum(), trim()
    return set_memory_limit((resident() + room * MIB) * 50 // 49, folder=folder)


@pytest.mark.parametrize(
    ("job", "room"),
    [
        ("ten_times", 96),
        ("optimizers", 112),
        ("checkpoints", 96),
        ("arrays_beside_tensors", 128),
        ("mapped_data", 128),
        ("serving", 96),
        ("workers", 160),
        ("transformers", 160),
        ("lightning", 320),  # it builds its checkpoint in memory, and tensors make way for that
        pytest.param("inductor", 224, marks=pytest.mark.slow),
    ],
)
def test_a_job_stays_under_its_limit_with_the_same_bits(job, room, tmp_path):
    plain = measured(JOBS, job, tmp_path)
    paged = measured(JOBS, job, tmp_path, ROOM=str(room * MIB))
    assert succeeds(paged) == succeeds(plain) != ""
    limit = imports_of(paged) + room * MIB
    assert paged.peak <= 1.02 * limit < plain.peak - 32 * MIB


def test_the_idle_pages_of_small_tensors_make_way_for_arrays(tmp_path):
    job = measured(JOBS, "small_tensors_then_arrays", tmp_path, ROOM=str(128 * MIB))
    assert succeeds(job) and job.peak <= 1.02 * (imports_of(job) + 128 * MIB)


def test_a_limit_takes_on_older_tensors_and_can_be_lifted(tmp_path):
    arguments = JOBS, "older_tensors", tmp_path
    assert succeeds(python(*arguments, ROOM=str(96 * MIB))) == succeeds(python(*arguments))


def test_run_holds_all_the_ranks_of_torchrun_to_one_limit_and_reports_the_cost(tmp_path):
    job = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        JOBS,
        "ranks",
        tmp_path,
    )
    plain, report = measured(*job), tmp_path / "report.json"
    limit = plain.peak - 500 * MIB
    paged = measured(*RUN, f"--memory={limit}", "--spill-folder", tmp_path, "--json", report, *job)
    assert succeeds(paged) == succeeds(plain) != "" and paged.peak <= 1.02 * limit
    cost = json.loads(report.read_text())["job"]
    assert cost["limit_bytes"] == limit and cost["waited_seconds"] > 0
    assert cost["moved_bytes"] >= cost["written_bytes"] > 500 * MIB and cost["read_bytes"] > 0
    assert re.search(r"The memory limit of .* moved .* The job waited \d", paged.stderr)


def test_run_refuses_a_limit_below_the_imports_and_bad_options_before_the_program_goes_on(tmp_path):
    for options, cause in [
        (["--memory=100MiB"], r"100.0 MiB is too low. Python, its imports .* take \d+\.\d MiB"),
        (["--memory=lots"], "'lots' is not a size"),
        (["--memory=120%"], "at most 100"),
        (["--memory=auto", "--spill-folder", tmp_path / "missing"], "is not a folder"),
        (["--memory=auto", "--spill-folder=/dev/shm"], "it is in RAM"),
        (["--spill-folder", tmp_path], "needs that"),
    ]:
        ended = python(*RUN, *options, "-c", "import torch; print('ran')")
        assert (ended.returncode, ended.stdout) == (2, "") and re.search(cause, ended.stderr)


@isolated
def test_sizes_and_a_refused_limit_that_leaves_the_former_one():
    environment = dict(os.environ)
    assert set_memory_limit(None) is None and set_memory_limit("64GiB") == 64 << 30
    with pytest.raises(ValueError, match="too low"):
        set_memory_limit("10MiB")
    for size, error in (0, ValueError), ("0%", ValueError), (True, TypeError), ([], TypeError):
        with pytest.raises(error):
            set_memory_limit(size)
    assert paging()["limit_bytes"] == 64 << 30
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    auto = set_memory_limit("auto")
    assert auto <= 0.9 * total and set_memory_limit("45 %") == pytest.approx(auto / 2, rel=0.1)
    set_memory_limit(None)
    assert os.environ == environment
    with pytest.raises(torch.OutOfMemoryError, match="The arena"), arena(limit="1%"):
        torch.empty(total // 99, dtype=torch.uint8)


@isolated
def test_a_job_that_fits_moves_nothing_and_makes_no_file(tmp_path):
    limit_to(128, tmp_path)
    for size in range(1, 12):
        held = [mebibytes(size) + 1 for _ in range(80 // size - 1)]
        del held
    assert paging()["moved_bytes"] == 0 and not open_files(tmp_path)


@isolated
def test_an_operator_that_cannot_fit_is_named_and_no_tensor_is_lost():
    limit_to(64)
    held = [mebibytes(16) * index for index in range(8)]
    with pytest.raises(
        torch.OutOfMemoryError, match=r"aten::outer needs 256\.\d MiB.* would take a limit"
    ):
        torch.outer(torch.ones(8192), torch.ones(8192))
    arrays = [np.ones(MIB) for _ in range(12)]
    with pytest.raises(torch.OutOfMemoryError, match="all else that cannot move take"):
        mebibytes(1)
    del arrays
    assert [it.mean().item() for it in held] == list(range(8))


@isolated
def test_a_full_disk_names_the_folder_and_loses_no_tensor(tmp_path):
    limit_to(48, tmp_path)
    held, (_, most) = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (18 * MIB, most))
    with pytest.raises(torch.OutOfMemoryError, match=f"{tmp_path} failed: File too large"):
        for index in range(40):
            held.append(torch.full([MIB], float(index)))
    assert [it.mean().item() for it in held] == list(range(len(held)))
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    held += [torch.full([MIB], float(index)) for index in range(len(held), 40)]
    assert [it.mean().item() for it in held] == list(range(40))


@isolated
def test_under_ulimit_the_error_says_that_paging_does_not_help():
    limit_to(48)
    size = int(Path("/proc/self/statm").read_text().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (size + 512 * MIB, resource.RLIM_INFINITY))
    with pytest.raises(torch.OutOfMemoryError, match=r"ulimit -v.* Paging does not help"):
        [mebibytes(16) for _ in range(64)]


@isolated
def test_the_file_is_bounded_and_uncached_and_what_is_only_read_is_written_once(tmp_path):
    def file_bytes():
        return sum(os.fstat(file).st_size for file in open_files(tmp_path))

    limit_to(48, tmp_path)
    weights = [mebibytes(2 + index % 5) for index in range(40)]
    total = sum(it.nbytes for it in weights)
    for _ in range(6):
        assert all(it.sum() == it.numel() for it in weights)
    assert paging()["written_bytes"] <= total < paging()["moved_bytes"] / 3
    for step in range(8):
        for index, weight in enumerate(weights):
            weights[index] = weight.add_(1) if (index + step) % 2 else weight + 1
        assert file_bytes() <= 1.5 * (total - 24 * MIB)
    (file,) = open_files(tmp_path)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    with open(f"/proc/self/fd/{file}", "rb") as cached:
        while cached.read(MIB):
            pass
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before) * 512 > total / 2
    del weights, weight
    assert has_no_file(tmp_path)


def test_a_long_run_that_pages_says_so_once():
    source = """
        import time, torch, torcharena
        from support import resident
        torcharena.set_memory_limit(resident() + (64 << 20))
        held, start = [torch.ones(1 << 20) for _ in range(24)], time.monotonic()
        while time.monotonic() < start + 11.5:
            [it.sum() for it in held], time.sleep(0.2)
    """
    ended = program(source, PYTHONPATH=str(JOBS.parent))
    assert succeeds(ended) == "" and ended.stderr.count("are moving to disk") == 1


@pytest.mark.parametrize(
    ("before", "after", "fault"),
    [
        ("pass", "pass", "ctypes.memmove(read_only, b'x', 1)"),
        ("faulthandler.enable()", "pass", "ctypes.string_at(8)"),
        ("pass", "faulthandler.enable()", "ctypes.memmove(read_only, b'x', 1)"),
        ("pass", "faulthandler.enable()", "faulthandler._stack_overflow()"),
        ("faulthandler.enable()", "faulthandler.disable()", "os.kill(os.getpid(), 11)"),
    ],
)
def test_a_real_segfault_crashes_as_it_does_without_a_limit(before, after, fault):
    source = f"""
        import ctypes, faulthandler, os, resource, subprocess, torch, torcharena
        from support import resident
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        read_only = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p)
        {before}
        torcharena.set_memory_limit(resident() + (64 << 20))
        {after}
        held = [torch.ones(1 << 20) for _ in range(24)]
        subprocess.run("true")
        {fault}
    """
    ended = program(source, PYTHONPATH=str(JOBS.parent))
    is_handled = "enable" in before + after and "disable" not in after
    assert ended.returncode == -signal.SIGSEGV
    assert ended.stderr.count("Fatal Python error: Segmentation fault") == is_handled


@pytest.mark.parametrize("seed", range(2))
def test_no_write_is_lost_whatever_else_is_going_on(seed, tmp_path):
    assert succeeds(python(JOBS.with_name("writers.py"), seed, tmp_path)) == "no write was lost\n"


def test_writes_are_lost_without_the_barrier(tmp_path):
    ended = python(JOBS.with_name("writers.py"), 0, tmp_path, "--no-barrier")
    assert ended.returncode == 1 and "lost a write" in ended.stderr
