"""Programs that waste memory. Each takes the kind of advice to follow, or None."""

import multiprocessing
import os
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
        self.act, self.down = nn.GELU(), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, is_checkpointed=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(16) for _ in range(12))
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
        return x


def evaluates(cure):
    with torch.set_grad_enabled(cure != "no_grad"):
        Net().eval()(torch.randn(64, 1024, 16)).sum().item()


def trains(cure):
    model, batch = Net(cure == "checkpointing"), torch.randn(64, 1024, 16)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(2):
        for part in batch.chunk(2 if cure == "smaller_batch" else 1):
            with torch.autocast("cpu", torch.bfloat16, enabled=cure == "lower_precision"):
                loss = model(part).mean()
            loss.backward()
        optimizer.step(), optimizer.zero_grad()


def validates(cure):
    """The last result of each validation, with its graph, lives through the next epoch."""
    model, batch = Net(), torch.randn(48, 1024, 16)
    for _ in range(2):
        model(batch).mean().backward(retain_graph=True)
        with torch.set_grad_enabled(cure != "no_grad"):
            for _ in range(2):
                loss = model(batch).mean()


def trains_a_flat_stack(cure):
    model = nn.Sequential(*(it for _ in range(18) for it in (nn.Linear(16, 16), nn.Tanh())))
    x = torch.randn(1 << 19, 16)
    y = checkpoint_sequential(model, 6, x, use_reentrant=False) if cure else model(x)
    y.mean().backward()


def wide(dtype=None):
    return nn.Sequential(*(nn.Linear(2048, 2048, dtype=dtype) for _ in range(24)))


def serves(cure):
    dtype = torch.bfloat16 if cure else torch.float32
    model = wide(dtype)
    with torch.no_grad():
        model(torch.ones(1, 2048, dtype=dtype))
    time.sleep(0.2)


def steps_adam(cure):
    model = wide()[:12]
    optimizer = (torch.optim.Adafactor if cure else torch.optim.Adam)(model.parameters())
    for _ in range(2):
        model(torch.ones(1, 2048)).mean().backward()
        optimizer.step(), optimizer.zero_grad()


def loads(cure, mmap=False):
    with torch.device("meta" if cure else "cpu"):
        model = wide()
    model.load_state_dict(state := torch.load(os.environ["WEIGHTS"], mmap=mmap), assign=bool(cure))
    with torch.no_grad():
        model(torch.ones(1, 2048))
    time.sleep(0.2)


def loads_a_mapping(cure):
    loads(cure, mmap=True)


def broadcasts(cure):
    a, b = torch.randn(1600, 64), torch.randn(1600, 64)
    for part in a.chunk(16 if cure else 1):
        (part[:, None] - b[None]).norm(dim=-1).argmin(1)


class Decoding(torch.utils.data.Dataset):
    def __init__(self, workers):
        self.all_are_full = multiprocessing.Barrier(workers)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if not hasattr(self, "table"):
            self.table = np.ones(128 << 20, np.uint8)
            self.all_are_full.wait()
        time.sleep(0.15)
        return index


def has_many_workers(cure):
    workers = 2 if cure else 4
    list(torch.utils.data.DataLoader(Decoding(workers), num_workers=workers))


class Listed(torch.utils.data.Dataset):
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(0.1)
        return sum(len(entry) for entry in self.entries[:: 1 if index < 2 else 1000])


def reads_a_list(cure):
    shape = 1 << 19, 320
    entries = np.ones(shape, np.uint8) if cure else [os.urandom(shape[1]) for _ in range(shape[0])]
    list(torch.utils.data.DataLoader(Listed(entries), num_workers=2))


def is_tuned(_):
    model, batch = Net(is_checkpointed=True), torch.randn(16, 1024, 16)
    optimizer = torch.optim.Adafactor(model.parameters())
    loader = torch.utils.data.DataLoader(batch, batch_size=8, num_workers=1)
    for part in loader:
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(part).mean()
        loss.backward(), optimizer.step(), optimizer.zero_grad()
    with torch.no_grad():
        model(batch)


if __name__ == "__main__":
    # Optimizers and checkpointing import it, which is no part of what a cure saves.
    import torch._dynamo

    globals()[sys.argv[1]](sys.argv[2] if sys.argv[2:] else None)
    # Nor is what a CUDA build of torch touches as it exits.
    import ctypes

    ctypes.CDLL(None).on_exit(ctypes.CDLL(None)._exit, 0)
