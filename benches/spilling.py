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
SIDES = "checkpointing", "spill", "spill-unneeded"
# Each turn also has a first step that is not timed, since another side has had its pages.
STEPS_A_TURN = 2


def resnet():
    import timm

    model, x = timm.create_model("resnet50"), torch.randn(12, 3, 224, 224)
    return model, lambda: model(x), model.set_grad_checkpointing


def bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    model = BertModel(BertConfig(**sizes, use_cache=False))
    x = torch.randint(1000, (16, 256))

    def set_checkpointing(is_on):
        if is_on != model.is_activation_checkpointing:
            getattr(model, f"activation_checkpointing_{'enable' if is_on else 'disable'}")()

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
        while high - low > peak // 200:
            middle = (low + high) // 2
            low, high = (low, middle) if self.fits(middle) else (middle, high)
        return high


def compare(name, training, rounds, wanted):
    training.step(plain := arena())
    peak, expected = plain.stats.peak_bytes, training.digest()
    sides = {
        "plain": arena,
        "checkpointing": arena,
        "spill": lambda: arena(limit=peak // 4, spill=True),
        "spill-unneeded": lambda: arena(limit=peak * 2, spill=True),
    }
    sides = {side: make for side, make in sides.items() if side == "plain" or side in wanted}
    steps = {side: own_copy(train, side) for side in sides}
    seconds, last = {side: [] for side in sides}, {}

    def step(side):
        block, before = sides[side](), bytes_read_from_disk()
        taken = training.step(block, steps[side])
        last[side] = block, bytes_read_from_disk() - before
        if side != "checkpointing" and training.digest() != expected:
            raise SystemExit(f"{name} got other gradients under {side}")
        return taken

    for side in sides.keys() & {"spill"}:
        step(side)  # a line's first pass learns what has to move
    for _ in range(rounds):
        for side in random.sample(list(sides), len(sides)):
            training.set_checkpointing(side == "checkpointing")
            seconds[side] += [step(side) for _ in range(1 + STEPS_A_TURN)][1:]
    training.set_checkpointing(False)

    print(f"\n{name}: the plain step takes {statistics.median(seconds['plain']):.2f} s")
    print("| Side | Peak, MiB | Time | Quartiles | Moved, MiB | Read from disk, MiB |")
    print("|---|---|---|---|---|---|")
    for side in sides:
        ratios = [a / b for a, b in zip(seconds[side], seconds["plain"], strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        block, read = last[side]
        moved = block._spilled().get("cpu", 0)
        print(
            f"| {side} | {block.stats.peak_bytes / MIB:.0f} | {middle:.2f} "
            f"| {low:.2f} to {high:.2f} | {moved / MIB:.0f} | {read / MIB:.0f} |",
            flush=True,
        )
    if "least" in wanted:
        least = training.least_limit(peak)
        print(f"The least limit that works: {least / MIB:.0f} MiB, {least / peak:.3f} of the peak")


def main():
    models = {"resnet": resnet, "bert": bert}
    everything = ",".join([*SIDES, "least"])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models), help=", ".join(models))
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--sides", default=everything, help=everything)
    options = parser.parse_args()
    torch.set_num_threads(2)
    for name in options.models:
        compare(name, Training(models[name]), options.rounds, options.sides.split(","))


if __name__ == "__main__":
    main()
