"""Training under `spill=True`, beside the plain step and checkpointing, taking turns."""

import argparse
import contextlib
import hashlib
import random
import statistics
import time
from pathlib import Path

import torch

from torcharena import arena

MIB = 1 << 20


def resnet():
    import timm

    model, x = timm.create_model("resnet50"), torch.randn(12, 3, 224, 224)
    return model, lambda: model(x), model.set_grad_checkpointing


def bert():
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))
    x = torch.randint(1000, (16, 256))

    def set_checkpointing(is_on):
        model.gradient_checkpointing_enable() if is_on else model.gradient_checkpointing_disable()

    return model, lambda: model(x).last_hidden_state, set_checkpointing


def bytes_read_from_disk():
    """Reads that the page cache answers do not count."""
    return int(Path("/proc/self/io").read_text().split("\nread_bytes:")[1].split()[0])


def train(block, forward):
    with block:
        forward().square().mean().backward()


def own_copy(function, name):
    """Passes learn from others of the same line, so each side needs its own."""
    return type(function)(function.__code__.replace(co_filename=name), function.__globals__)


class Training:
    def __init__(self, make):
        torch.manual_seed(0)
        self.model, self.forward, self.set_checkpointing = make()
        self.step(contextlib.nullcontext())  # allocates the gradients

    def step(self, block, run=train):
        """Returns the seconds that it took."""
        self.model.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        start = time.perf_counter()
        run(block, self.forward)
        return time.perf_counter() - start

    def digest(self):
        digest = hashlib.sha256()
        for weight in self.model.parameters():
            if weight.grad is not None:
                digest.update(weight.grad.numpy())
        return digest.digest()

    def fits(self, limit):
        try:
            self.step(arena(limit=limit, spill=True))
        except torch.OutOfMemoryError:
            return False
        return True

    def least_limit(self, peak):
        low, high = 0, peak // 4
        while high - low > peak // 250:
            middle = (low + high) // 2
            low, high = (low, middle) if self.fits(middle) else (middle, high)
        return high


def compare(name, training, rounds, wanted):
    training.step(plain := arena())
    peak, expected = plain.stats.peak_bytes, training.digest()
    quarter = {"limit": peak // 4, "spill": True}
    sides = {
        "plain": lambda: arena(),
        "checkpointing": lambda: arena(),
        "spill": lambda: arena(**quarter),
        # A pass whose limit is new learns nothing from the last.
        "spill-unlearned": lambda: arena(limit=peak // 4 - random.randrange(1, 4096), spill=True),
        "spill-unneeded": lambda: arena(limit=peak * 2, spill=True),
    }
    sides = {side: make for side, make in sides.items() if side == "plain" or side in wanted}
    steps = {side: own_copy(train, side) for side in sides}
    seconds, last = {side: [] for side in sides}, {}
    for _ in range(1 + rounds):
        for side in random.sample(list(sides), len(sides)):
            training.set_checkpointing(side == "checkpointing")
            block, before = sides[side](), bytes_read_from_disk()
            seconds[side].append(training.step(block, steps[side]))
            last[side] = block, bytes_read_from_disk() - before
            if training.digest() != expected and side != "checkpointing":
                raise SystemExit(f"{name} got other gradients under {side}")
    training.set_checkpointing(False)

    print(f"\n{name}: the plain step takes {statistics.median(seconds['plain'][1:]):.2f} s")
    print("| Side | Peak, MiB | Time | Quartiles | Moved, MiB | Read from disk, MiB |")
    print("|---|---|---|---|---|---|")
    for side, (block, read) in last.items():
        ratios = [a / b for a, b in zip(seconds[side][1:], seconds["plain"][1:], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        moved = block._spilled().get("cpu", 0)
        print(
            f"| {side} | {block.stats.peak_bytes / MIB:.0f} | {middle:.3f} | {low:.3f} to {high:.3f} "
            f"| {moved / MIB:.0f} | {read / MIB:.0f} |",
            flush=True,
        )
    if "least" in wanted:
        least = training.least_limit(peak)
        print(
            f"The least limit that works is {least / MIB:.0f} MiB, {least / peak:.3f} of the peak"
        )


def main():
    models = {"resnet": resnet, "bert": bert}
    everything = "checkpointing,spill,spill-unlearned,spill-unneeded,least"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models), help=", ".join(models))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--sides", default=everything, help=everything)
    options = parser.parse_args()
    torch.set_num_threads(2)
    for name in options.models:
        compare(name, Training(models[name]), options.rounds, options.sides.split(","))


if __name__ == "__main__":
    main()
