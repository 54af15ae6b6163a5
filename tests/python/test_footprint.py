"""The pool takes no more of the machine than stock PyTorch would, and says truly what it holds."""

import copy
import ctypes
import io
import mmap
import os
import pickle
import random
import resource
from pathlib import Path

import pytest
import torch

from support import MIB, isolated, mebibytes
from torcharena import arena, keep, stats, trim


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


class Growth:
    """Of the process's resident memory, from now on."""

    def __init__(self):
        torch.set_num_threads(1)
        # Code is paged in at its first use, and that of exceptions is large.
        with arena(limit="8MiB"), pytest.raises(torch.OutOfMemoryError):
            torch.cat([mebibytes(1), torch.full([9], 1.0)]).repeat(9)
        trim()
        self.forget_peak()
        self.start = status("RssAnon")

    def forget_peak(self):
        Path("/proc/self/clear_refs").write_text("5")
        self.files = status("RssFile")

    def now(self):
        return status("RssAnon") - self.start

    def peak(self):
        # Under pressure the kernel drops libraries' pages, which were still there at the peak.
        files = max(self.files, status("RssFile"))
        return status("VmHWM") - files - status("RssShmem") - self.start


def with_slack(size):
    """As the manual states it, and 3 MiB for what the interpreter takes meanwhile."""
    return size + size // 32 + 10 * MIB + 3 * MIB


def untouched(size):
    return torch.empty(size, dtype=torch.uint8)


@isolated
def test_a_growing_tensor_leaves_no_holes_resident():
    growth, joined, peaks = Growth(), torch.empty(0), []
    for _ in range(24):
        # Pass by pass, so that the kernel has no time to map libraries' pages and drop them again.
        growth.forget_peak()
        with arena():
            joined = keep(torch.cat([joined, mebibytes(3)]))
        peaks.append(growth.peak())
    peak, allowed = max(peaks), with_slack(stats().peak_bytes)
    assert peak < allowed, (peak, allowed)
    assert joined.min() == 1


@isolated
def test_the_leak_watch_gives_back_what_its_censuses_took():
    # A census takes memory in proportion to the objects that it walks.
    objects = [[] for _ in range(500_000)]
    growth, kept = Growth(), []
    for _ in range(40):
        with arena():
            kept.append(keep(mebibytes(4)))
        assert growth.now() - stats().reserved_bytes < 8 * MIB
    assert objects


@pytest.mark.parametrize("seed", range(2))
@isolated
def test_a_limit_bounds_resident_memory_whatever_the_sizes(seed):
    growth, choices, held, refusals = Growth(), random.Random(seed), [], 0
    with arena(limit=64 * MIB):
        for _ in range(1500):
            try:
                held.append(torch.ones(int(2 ** choices.uniform(6, 24))))
            except torch.OutOfMemoryError:
                held, refusals = choices.sample(held, len(held) // 3), refusals + 1
            assert growth.now() - 3 * MIB <= stats().reserved_bytes <= with_slack(64 * MIB)
    assert growth.peak() < with_slack(64 * MIB) and refusals > 20


@isolated
def test_near_a_limit_the_idle_pages_of_earlier_work_go_back():
    growth = Growth()
    with arena():
        mebibytes(128)
    with arena(limit="32MiB"):
        mebibytes(1)
        assert growth.now() > 120 * MIB
        mebibytes(20)
        assert growth.now() < with_slack(32 * MIB)


@isolated
def test_idle_pages_make_way_for_a_large_tensor_outside_arenas():
    growth = Growth()
    with arena():
        mebibytes(64)
    mebibytes(64)
    assert growth.peak() < with_slack(64 * MIB)


@pytest.mark.parametrize(("count", "rows"), [(1, 256), (64, 4)])
@isolated
def test_only_what_is_written_becomes_resident(count, rows):
    growth = Growth()
    with arena():
        caches = [torch.empty(rows, MIB // 4) for _ in range(count)]
        for cache in caches:
            cache[:, 0] = 1
        assert growth.peak() < 8 * MIB


@isolated
def test_a_cache_that_is_written_in_another_place_each_time_does_not_fill_up():
    growth = Growth()
    for row in range(32):
        with arena():
            cache = torch.empty(32, MIB)
            cache[row] = mebibytes(4)
    assert growth.peak() < with_slack(8 * MIB)


@isolated
def test_the_kernel_may_not_refill_what_was_trimmed():
    growth, survivors = Growth(), []
    with arena():
        pairs = [(torch.ones(MIB // 16), mebibytes(2)) for _ in range(16)]
        survivors += [small for small, _ in pairs]
        del pairs
    trim()
    assert growth.now() < 6 * MIB and stats().reserved_bytes < 5 * MIB
    eligible = []
    for line in Path("/proc/self/smaps").read_text().splitlines():
        name, value = line.split()[:2]
        if not name.endswith(":"):
            mapping = range(*(int(it, 16) for it in name.split("-")))
        elif name == "THPeligible:" and value == "1":
            eligible.append(mapping)
    assert not any(it.data_ptr() in mapping for it in survivors for mapping in eligible)


@isolated
def test_locked_pages_go_back_too():
    growth = Growth()
    with arena():
        blocks = [mebibytes(size) for size in (1, 40, 1)]
        for block in blocks:
            page = ctypes.c_void_p(block.data_ptr()), ctypes.c_size_t(mmap.PAGESIZE)
            assert ctypes.CDLL(None).mlock(*page) == 0
    del blocks, block
    trim()
    assert growth.now() < 3 * MIB and stats().reserved_bytes == status("VmLck") == 0


@isolated
def test_address_space_and_commitment_follow_what_is_in_use():
    Growth()
    space, committed, survivors = status("VmSize"), status("VmData"), []
    with arena():
        blocks = [untouched(size * MIB) for size in (8,) * 128 + (2048,)]
        assert status("VmSize") - space < 6144 * MIB
        survivors.append(blocks[64])
    trim()
    assert status("VmData") - committed < 32 * MIB and status("VmSize") - space < 256 * MIB


@pytest.mark.parametrize(("limit", "field"), [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")])
@isolated
def test_what_is_idle_never_stands_between_an_arena_and_a_limit_of_the_system(limit, field):
    Growth()
    most = status(field) + 1500 * MIB
    with arena():
        blocks = [untouched(8 * MIB) for _ in range(128)]
    resource.setrlimit(getattr(resource, limit), (most, most))
    with arena():
        assert len(untouched(1024 * MIB)) and torch.ones(9).sum() == 9
        with pytest.raises(torch.OutOfMemoryError):
            untouched(2048 * MIB)
    assert len(bytearray(50 * MIB)) and len(blocks) == 128


@isolated
def test_fork_works_after_more_than_all_the_memory_was_allocated():
    total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with arena():
        blocks = [untouched(total // 2) for _ in range(5)]
    assert stats().reserved_bytes < MIB and len(blocks) == 5
    if (child := os.fork()) == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@isolated
def test_pages_that_move_after_a_fork_stay_private_to_each_process():
    torch.set_num_threads(1)
    shared = []
    with arena():
        shared += [torch.full([2 * MIB], float(number)) for number in range(6)]

    def replace_every_other(value):
        del shared[::2]
        with arena():
            return torch.full([5 * MIB], value).eq(value).all()

    if (child := os.fork()) == 0:
        os._exit(0 if replace_every_other(-1.0) and shared[0].eq(1).all() else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert all(tensor.eq(number).all() for number, tensor in enumerate(shared))
    assert replace_every_other(-2.0) and shared[2].eq(5).all()


def saved_the_old_way(tensor):
    file = io.BytesIO()
    torch.save(tensor, file, _use_new_zipfile_serialization=False)
    return io.BytesIO(file.getvalue())


def over(storage):
    return torch.empty(0).set_(storage)


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "legacy load": lambda x: torch.load(saved_the_old_way(x)),
    "clone": lambda x: over(x.untyped_storage().clone()),
    "new": lambda x: over(x.untyped_storage().new().resize_(x.nbytes)).copy_(x),
    "from_buffer": lambda x: over(torch.UntypedStorage.from_buffer(x.numpy(), dtype=torch.uint8)),
}


@pytest.mark.parametrize("make", COPIES.values(), ids=COPIES)
def test_storages_that_python_makes_are_counted_and_limited(make):
    original = torch.rand(MIB)
    with arena() as block:
        made = make(original)
        assert block.stats.live_bytes == 4 * MIB and torch.equal(made, original)
    with arena(limit="1MiB"), pytest.raises(torch.OutOfMemoryError):
        make(original)
    before = stats().live_bytes
    outside = make(original)
    assert stats().live_bytes <= before and torch.equal(outside, original)
