"""Profiles beside other threads, and across `fork`."""

import os
import threading
import warnings

import torch
from profiles import peak_of, roles, sums
from torch import nn

from support import MIB, isolated, mebibytes, program, succeeds
from torcharena import arena


@isolated
def test_profiles_on_many_threads_add_up_while_reports_are_made():
    def train():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        for _ in range(40):
            with arena(profile=True) as block:
                blocks.append(block)
                model(torch.ones(4, 8)).sum().backward()
            assert roles(peak_of(block))["activation"]

    blocks = []
    threads = [threading.Thread(target=train) for _ in range(3)]
    [thread.start() for thread in threads]
    while any(thread.is_alive() for thread in threads):
        [block.report() for block in blocks[-1:]]
    assert len(blocks) == 120


@isolated
def test_profiles_share_a_model_with_threads_that_train_it_and_with_forked_children():
    def train():
        while not stop.is_set():
            with arena(profile=True):
                outputs.append(model(torch.ones(4, 8)).sum())
                outputs[-1].backward(retain_graph=True)
                model.zero_grad()
            del outputs[:-4]

    def child():
        try:
            inherited = peak_of(outer)
            with arena(profile=True) as own:
                nn.Sequential(nn.Tanh())(mebibytes(1))
            found = sums(peak_of(own), lambda row: row.module)
            os._exit(0 if inherited and found == {None: MIB, "0": MIB} else 1)
        finally:
            os._exit(2)

    warnings.simplefilter("ignore", DeprecationWarning)  # for a fork among threads
    model, stop, outputs = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), threading.Event(), []
    trainer = threading.Thread(target=train)
    trainer.start()
    with arena(profile=True) as outer:
        for _ in range(10):
            # These die with graphs that the other thread may be running backward through.
            for _ in range(50):
                sum(outputs, torch.ones(()))
            with arena(profile=True) as inner:
                model(torch.ones(4, 8))
            assert peak_of(inner)
            assert os.waitpid(os.fork() or child(), 0)[1] == 0
    stop.set()
    trainer.join()


def test_naming_modules_lets_no_other_thread_meet_a_tensor_that_is_half_made():
    """Names are looked up as a tensor is born. With many, the other thread is waiting by then."""
    source = """
        import gc, sys, threading, torch, torcharena
        from torch import nn
        is_done = threading.Event()
        def collect():
            while not is_done.is_set():
                gc.collect(0)
        with torcharena.arena(profile=True):
            model, others = nn.Linear(4, 4), [nn.Tanh() for _ in range(20_000)]
            x = torch.ones(4)
            sys.setswitchinterval(1e-5)
            threading.Thread(target=collect).start()
            model(x)
            is_done.set()
    """
    succeeds(program(source))
