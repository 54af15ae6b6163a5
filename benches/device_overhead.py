"""What counting costs on a CUDA device, as ratios. Run it under tests/cuda/with-cuda."""

import contextlib
import ctypes
import multiprocessing
import os
import time

import torch
from overhead import in_turn, show

SAMPLE_SECONDS = 0.002


def allocate_and_free():
    like = torch.empty(1024, device="cuda")
    return lambda: torch.empty_like(like)


def launch_bound_step():
    layers = [torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(8)]
    model, batch = torch.nn.Sequential(*layers).cuda(), torch.ones(8, 64, device="cuda")
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def sampler(work, scope=contextlib.nullcontext):
    def sample():
        with scope():
            work()
            count, start = 0, time.perf_counter()
            while time.perf_counter() - start < SAMPLE_SECONDS:
                for _ in range(5):
                    work()
                count += 5
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / count

    return sample


def serve_stock(pipe):
    """Stock PyTorch needs a process in which no arena has ever opened."""
    while job := pipe.recv():
        sample = sampler(job())
        while pipe.recv():
            pipe.send(sample())


def compare(job, pipe):
    from torcharena import arena

    pipe.send(job)
    work = job()
    stock, inside, outside = in_turn(
        lambda: pipe.send(True) or pipe.recv(),
        sampler(work, lambda: arena(limit={"cuda": "1GiB"})),
        sampler(work),
    )
    pipe.send(False)
    title = job.__name__.replace("_", " ")
    show(f"{title} in an arena / stock", inside, stock)
    show(f"{title} outside arenas / stock", outside, stock)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    pipe, other_end = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve_stock, args=(other_end,)).start()
    is_double = hasattr(ctypes.CDLL(None), "cuda_double_calls")
    print("On the test double" if is_double else f"On {torch.cuda.get_device_name()}")
    compare(allocate_and_free, pipe)
    compare(launch_bound_step, pipe)
    pipe.send(None)
