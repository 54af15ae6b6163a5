"""`torcharena run` explains the memory of a whole job, and still does after a kill."""

import re
import signal

import pytest
import torch
from runs import leaks, run

from support import MIB

TRAINER = """
    import sys, torch, transformers
    class Tokens(torch.utils.data.Dataset):
        def __len__(self):
            return 64
        def __getitem__(self, index):
            return dict.fromkeys(["input_ids", "labels"], torch.randint(3, 2000, (256,)))
    config = transformers.GPT2Config(vocab_size=2000, n_layer=3, n_embd=256, n_head=4)
    options = transformers.TrainingArguments(
        sys.argv[1], max_steps=3, use_cpu=True, dataloader_num_workers=2, save_strategy="no"
    )
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, options, train_dataset=Tokens()).train()
"""
ARRAYS = """
    import time, numpy as np, torch
    table = np.ones((400, 1 << 17))
    scaled = table * 2
    time.sleep(0.3)
    del table, scaled
    torch.ones(4)
"""
RANKS = """
    import time, numpy, torch
    torch.distributed.init_process_group("gloo")
    layers = [torch.nn.Linear(2048, 2048) for _ in range(4)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    for _ in range(3):
        model(torch.ones(8, 2048)).sum().backward()
    table = numpy.ones(8 << 20)
    torch.distributed.barrier(), time.sleep(1.5)
    del table
    torch.distributed.destroy_process_group()
"""
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"


def names(ran):
    return {process["name"] for process in ran.job.processes}


def assert_explained(ran):
    print(f"ours {ran.job.peak_bytes >> 20}, outside {ran.peak >> 20} MiB", ran.job.parts)
    assert ran.returncode == 0 and not leaks(ran), ran.stderr
    assert ran.job.peak_bytes == pytest.approx(ran.peak, rel=0.05)
    assert ran.job.parts["other"] < 0.15 * ran.job.peak_bytes


def test_a_trainer_with_workers_is_explained_down_to_the_librarys_lines(tmp_path):
    pytest.importorskip("transformers")
    ran = run(tmp_path, TRAINER, tmp_path)
    assert_explained(ran)
    assert {"main", "DataLoader worker 0", "DataLoader worker 1"} <= names(ran)
    rows = [row for row in ran.report["peak"] if row["role"] == "activation" and row["module"]]
    assert {row["born"]["line"] for row in rows} == {13}
    assert len({row["library_line"]["file"] for row in rows}) >= 3
    # Watching must not be what makes a worker copy its parent's heap.
    assert all(process["copied_bytes"] < 40 * MIB for process in ran.job.processes)


def test_arrays_have_their_part_and_their_lines(tmp_path):
    ran = run(tmp_path, ARRAYS)
    assert_explained(ran)
    assert ran.job.parts["numpy"] == pytest.approx(800 * MIB, rel=0.02)
    rows = {row["born"]["line"]: row["bytes"] for row in ran.report["arrays"]}
    assert rows == {3: 400 * MIB, 4: 400 * MIB}


def test_ranks_are_in_one_report(tmp_path):
    ran = run(tmp_path, RANKS, launcher=TORCHRUN)
    assert_explained(ran)
    weights = [row for row in ran.report["peak"] if row["role"] == "parameter"]
    for name in "rank 0", "rank 1":
        assert sum(row["bytes"] for row in weights if row["process"] == name) // MIB == 64


def test_a_spike_between_two_samples_is_the_peak(tmp_path):
    ran = run(tmp_path, "import os, torch, numpy\nnumpy.ones(300 << 17)\nos._exit(0)")
    assert ran.job.parts["numpy"] == pytest.approx(300 * MIB, rel=0.05)


def test_mapped_weights_are_tensors_and_other_files_and_shared_memory_are_not(tmp_path):
    torch.save({"weight": torch.ones(4096, 4096)}, tmp_path / "weights.pt")
    (tmp_path / "data").write_bytes(bytes(192 * MIB))
    source = """
        import os, sys, time, numpy as np, torch
        os.chdir(sys.argv[1])
        model = torch.nn.Linear(4096, 4096, bias=False, device="meta")
        model.load_state_dict(torch.load("weights.pt", mmap=True), assign=True)
        data = np.memmap("data", mode="r")
        shared = torch.UntypedStorage._new_shared(96 << 20).fill_(1)
        data.sum(), model(torch.ones(1, 4096)), time.sleep(0.3)
    """
    ran = run(tmp_path, source, tmp_path)
    [row] = [row for row in ran.report["peak"] if row["role"] == "parameter"]
    assert (row["bytes"], row["is_mapped"], row["born"]["line"]) == (64 * MIB, True, 5)
    sizes = [round(ran.job.parts[it] / MIB / 8) * 8 for it in ("tensors", "mapped_files", "shared")]
    assert sizes == [64, 192, 96] and ran.job.mapped_files[str(tmp_path / "data")] == 192 * MIB
    assert 256 * MIB < ran.job.reclaimable_bytes < ran.job.peak_bytes - 96 * MIB


WORKERS = """
    import sys, time, numpy as np, torch
    class Samples(torch.utils.data.Dataset):
        def __init__(self):
            self.seen = {{}}
        def __len__(self):
            return 80
        def __getitem__(self, index):
            self.seen[index] = {}
            time.sleep(0.01)
            return index
    if __name__ == "__main__":
        options = {{"num_workers": 2, "multiprocessing_context": sys.argv[1]}}
        loader = torch.utils.data.DataLoader(Samples(), **options)
        list(loader)
"""


@pytest.mark.parametrize(
    ("start", "sample", "members"),
    [
        ("fork", "torch.ones(1 << 20)", "tensors"),
        ("spawn", "torch.ones(1 << 20)", "tensors"),
        ("forkserver", "np.ones(1 << 19)", "arrays"),
        ("fork", "np.ones(1 << 19)", "arrays"),
        ("fork", "b'.' * (index + (4 << 20))", "objects"),
    ],
)
def test_a_leak_in_a_worker_has_its_process_and_holder(tmp_path, start, sample, members):
    ran = run(tmp_path, WORKERS.format(sample), start, flags=["--fail-on-leak"])
    found = {(it["process"], it["members"], it["direct_bytes"] // MIB) for it in leaks(ran)}
    assert found == {(f"DataLoader worker {n}", members, 160) for n in (0, 1)}, ran.stderr
    assert ran.returncode == 23 and all(".seen" in it["holder"] for it in leaks(ran))
    assert members == "objects" or {it["born"]["line"] for it in leaks(ran)} == {9}


@pytest.mark.parametrize(
    ("container", "step", "is_leak"),
    [
        ("[]", "held.append({'n': n, 'text': str(n) * (1 << 19)})", True),
        ("{}", "held.update((f'{n} {k}', float(k)) for k in range(10_000))", True),
        ("np.ones(0)", "held = np.concatenate([held, np.ones(1 << 17)])", True),
        ("collections.deque(maxlen=90)", "held.append(np.ones(1 << 17))", False),
        ("[None] * 100", "held[n] = np.ones(1 << 17)", False),
        ("[np.ones(1 << 17) for _ in range(64)]", "held[n % 64] += 1", False),
    ],
)
def test_containers_of_other_things_are_judged_as_tensors_are(tmp_path, container, step, is_leak):
    source = f"""
        import collections, numpy as np, torch
        held = {container}
        for n in range(100):
            torch.ones(8) + 1
            {step}
    """
    ran = run(tmp_path, source)
    assert [it["holder"] for it in leaks(ran)] == ["held"] * is_leak, ran.stderr


def test_an_array_that_a_tensor_wraps_is_counted_once(tmp_path):
    source = """
        import numpy as np, torch
        arrays, tensors = [], []
        for _ in range(50):
            arrays.append(np.ones(1 << 18)), tensors.append(torch.from_numpy(arrays[-1]))
    """
    assert sum(it["direct_bytes"] for it in run(tmp_path, source).report["groups"]) // MIB == 100


def test_work_on_a_librarys_thread_goes_to_the_line_that_started_it(tmp_path):
    source = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(torch.ones, 1 << 20).result()
            second = pool.submit(torch.ones, 1 << 21).result()
        threading.Thread(target=torch.ones, args=[1 << 22]).start()
    """
    rows = {
        row["born"]["line"]: row["bytes"] // MIB for row in run(tmp_path, source).report["peak"]
    }
    assert rows == {5: 4, 6: 8, 7: 16}


def test_a_killed_job_leaves_its_report_with_the_leak_and_the_limit_that_would_do(tmp_path):
    source = """
        import os, torch
        frames = []
        for _ in range(200):
            frames.append(torch.ones(1 << 20))
        os.kill(os.getpid(), 9)
    """
    ran = run(tmp_path, source, flags=["--html", tmp_path / "page.html"])
    assert ran.returncode == -signal.SIGKILL == -ran.job.killed_by
    assert ran.job.parts["tensors"] == pytest.approx(800 * MIB, rel=0.03)
    [leak] = leaks(ran)
    assert leak["is_lower_bound"] and leak["direct_bytes"] > 500 * MIB
    assert "killed by SIGKILL" in ran.stderr and re.search(r"held by +frames\[", ran.stderr)
    assert f"--memory {ran.job.least_memory_bytes // MIB}MiB" in ran.report["advice"][0]["text"]
    assert "killed by SIGKILL" in (tmp_path / "page.html").read_text()


def test_many_children_and_children_that_come_and_go(tmp_path):
    source = """
        import multiprocessing, os, subprocess, sys, time, torch
        def hold(barrier):
            held = torch.ones(1 << 21)
            barrier.wait(), time.sleep(3)
        torch.set_num_threads(1)
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(64)
        children = [context.Process(target=hold, args=[barrier]) for _ in range(64)]
        [child.start() for child in children], [child.join() for child in children]
        for _ in range(300):
            subprocess.run("true")
            if (pid := os.fork()) == 0:
                os._exit(0)
            os.waitpid(pid, 0)
    """
    ran = run(tmp_path, source)
    assert ran.returncode == 0 and ran.job.parts["other"] < 0.15 * ran.job.peak_bytes
    assert ran.job.parts["copied"] < 64 * 12 * MIB
    assert ran.job.parts["tensors"] == pytest.approx(64 * 8 * MIB, rel=0.1)
    assert sum(name.startswith("ForkProcess-") for name in names(ran)) == 64
    assert len(ran.job.processes) <= 257


def test_children_that_come_one_after_another_do_not_add_up(tmp_path):
    source = """
        import multiprocessing, torch
        def work(_):
            return torch.ones(20 << 20).sum().item()
        torch.set_num_threads(1)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            pool.map(work, range(40), 1)
    """
    ran = run(tmp_path, source)
    assert ran.job.least_memory_bytes < 1.05 * ran.job.peak_bytes
    assert all(it["saves_bytes"] <= 160 * MIB for it in ran.report["advice"])
    limited = run(tmp_path, source, flags=[f"--memory={ran.job.peak_bytes + 128 * MIB}"])
    assert limited.returncode == 0, limited.stderr


def test_a_worker_that_was_killed_is_named(tmp_path):
    source = """
        import os, torch
        def collate(batch):
            held.append(torch.ones(1 << 20))
            return os.kill(os.getpid(), 9) if len(held) == 100 else 0
        held = []
        list(torch.utils.data.DataLoader(range(200), num_workers=1, collate_fn=collate))
    """
    ran = run(tmp_path, source)
    assert (ran.returncode, ran.job.lost_process) == (1, "DataLoader worker 0")
    assert "DataLoader worker 0 ended without" in ran.stderr and leaks(ran)
