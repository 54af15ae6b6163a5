"""Trains on digits in nested arenas for a number of steps, and fails if memory creeps."""

import resource
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from digits import TRAINING, load, train_one_epoch
from torch import nn

from torcharena import arena, stats

BATCH = 16
MOST_GROWTH = 0.01


class Resident(NamedTuple):
    total: int
    data: int  # without the pages of libraries, which the kernel may drop and so hide a leak


def resident():
    _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return Resident(pages * resource.getpagesize(), (pages - of_files) * resource.getpagesize())


def main(steps):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a converged model's moments would otherwise slow it to a crawl
    per_epoch = TRAINING // BATCH
    epochs, samples = max(steps // per_epoch, 40), []
    with arena("run"):
        images, digits = load()
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(1, epochs + 1):
            train_one_epoch(model, optimizer, images, digits, BATCH)
            # The first quarter of a short run is left out, so that loading has been trimmed.
            if epoch >= min(epochs // 4, 40):
                samples.append((stats()[:2], resident()))
            if epoch % (epochs // 10) == 0:
                live = f"{stats().live_tensors} tensors, {resident().data:,} bytes of resident data"
                print(f"step {epoch * per_epoch:>9,}: {live}", flush=True)
    sizes = [size for _, size in samples]
    growth = (sizes[-1].data - min(size.data for size in sizes)) / sizes[0].total
    is_constant = len({live for live, _ in samples}) == 1
    print(f"live tensors and bytes {'stayed constant' if is_constant else 'changed'}")
    print(f"resident memory grew by {growth:.3%}")
    return not is_constant or growth >= MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
