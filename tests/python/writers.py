"""Threads change tensors in every way at once, under a tiny memory limit, and count their changes.

Meanwhile the main thread forks, is interrupted, and fills the disk. `python writers.py SEED FOLDER`
"""

import argparse
import contextlib
import ctypes
import faulthandler
import os
import random
import resource
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from support import MIB, resident
from torcharena import set_memory_limit
from torcharena._native import paging

COUNT = MIB // 4
libc = ctypes.CDLL(None)


def by_operator(tensor, value):
    tensor.add_(1)


def by_numpy(tensor, value):
    array = tensor.numpy()
    array += 1


def by_pointer(tensor, value):
    source = np.full(COUNT, value, np.int32)
    ctypes.memmove(tensor.data_ptr(), source.ctypes.data, MIB)


def by_file(tensor, value):
    with tempfile.TemporaryFile(buffering=0, dir="/dev/shm") as file:
        assert file.write(tensor.numpy()) == MIB
        os.pwrite(file.fileno(), np.frombuffer(os.pread(file.fileno(), MIB, 0), np.int32) + 1, 0)
        if value % 2:
            halves = np.split(tensor.numpy(), 2)
            assert os.preadv(file.fileno(), halves, 0) == MIB
        else:
            place = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(MIB), ctypes.c_long(0)
            assert libc.pread(file.fileno(), *place) == MIB


def by_socket(tensor, value):
    sender, receiver = socket.socketpair()
    with sender, receiver, ThreadPoolExecutor(1) as pool:
        pool.submit(sender.sendall, np.full(COUNT, value, np.int32))
        view = memoryview(tensor.numpy()).cast("B")
        while view:
            view = view[receiver.recv_into(view) :]


WAYS = by_operator, by_numpy, by_numpy, by_pointer, by_file, by_socket


def check(tensor, value, what):
    array = tensor.numpy()
    if not array.min() == array.max() == value:
        raise SystemExit(f"{what} lost a write: {value} became {np.unique(array)}")


def write(tensors, seed, is_over):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    chance, values = random.Random(seed), [0] * len(tensors)
    while not is_over.is_set():
        index, way = chance.randrange(len(tensors)), chance.choice(WAYS)
        for _ in range(chance.randrange(1, 30)):
            values[index] += 1
            way(tensors[index], values[index])
        check(tensors[index], values[index], way.__name__)
    for tensor, value in zip(tensors, values, strict=True):
        check(tensor, value, "the end")


def sweep(tensors, seed, is_over):
    """It is at each tensor so often that none can move out unseen."""
    arrays, sweeps = [tensor.numpy()[seed % 1024 :: COUNT // 2] for tensor in tensors], 0
    while not is_over.is_set():
        for array in arrays:
            array += 1
        sweeps += 1
        time.sleep(0)
    for array in arrays:
        check(torch.from_numpy(array), sweeps, "the sweep")


def churn(own):
    for tensor in own:
        with contextlib.suppress(torch.OutOfMemoryError):
            check(tensor + 1, tensor[0].item() + 1, "an operator")


def fork(own):
    """Each process goes on to change its own copy."""
    value = own[0][0].item()
    if child := os.fork():
        for tensor in own:
            tensor.add_(1)
        assert os.waitpid(child, 0)[1] == 0, "the child lost a write"
        return [check(tensor, value + 1, "the parent") for tensor in own]
    try:
        for tensor in own:
            check(tensor.sub_(5), value - 5, "the child")
        os._exit(0)
    finally:
        os._exit(1)


def interrupt(own):
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while True:
            churn(own)


def fill_the_disk(own):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    churn(own)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def take_out_the_barrier():
    """A seccomp filter has `mprotect` succeed without taking write access away, on every thread."""
    load, jump_if_equal, jump_if_set, answer = 0x20, 0x15, 0x45, 0x06
    steps = [
        (load, 0, 0, 0),  # the call's number
        (jump_if_equal, 0, 3, 10),  # mprotect
        (load, 0, 0, 32),  # its access
        (jump_if_set, 1, 0, 2),  # PROT_WRITE
        (answer, 0, 0, 0x5_0000),  # success
        (answer, 0, 0, 0x7FFF_0000),  # go ahead
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *it) for it in steps))
    no_new_privileges, seccomp = 38, 317
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, 1, 1, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("folder")
    parser.add_argument("--moves", type=int, default=3000, help="how many MiB must have moved out")
    parser.add_argument("--no-barrier", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    set_memory_limit(resident() * 50 // 49 + 48 * MIB, folder=options.folder)
    faulthandler.enable()
    if options.no_barrier:
        take_out_the_barrier()
    own, *others = ([torch.zeros(COUNT, dtype=torch.int32) for _ in range(24)] for _ in range(4))
    chance, is_over, start = random.Random(options.seed), threading.Event(), time.monotonic()
    with ThreadPoolExecutor(len(others)) as pool:
        work = zip([write, write, sweep], others, strict=True)
        writers = [
            pool.submit(function, it, chance.getrandbits(32), is_over) for function, it in work
        ]
        try:
            while paging()["moved_bytes"] < options.moves * MIB and not any(
                it.done() for it in writers
            ):
                (action,) = chance.choices([churn, fork, interrupt, fill_the_disk], [40, 3, 3, 1])
                action(own)
        finally:
            is_over.set()
        [writer.result() for writer in writers]
    print("no write was lost")
    print(f"{paging()} in {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
