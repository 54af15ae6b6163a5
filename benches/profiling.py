"""What a profile costs beside other profilers, and whether `torcharena run` grows as it watches."""

import argparse
import contextlib
import importlib.util
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
PYTHON = [sys.executable]
RUN = [sys.executable, "-m", "torcharena", "run"]
SIDES = ["plain", "arena", "profile", "run", "memray", "torch.profiler"]
# The first step of a turn is not timed, since a pool that waited has returned its pages.
STEPS_A_TURN = 2
WORKERS = 4
# Over the last nine tenths of a long run, it may gain this much.
MOST_GROWTH = 2 * MIB


def block_for(side):
    """What goes around each step."""
    if side in ("arena", "profile"):
        from torcharena import arena

        return arena(profile=side == "profile")
    if side == "torch.profiler":
        import torch

        # Its memory timeline needs all three.
        return torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True)
    return contextlib.nullcontext()


class Images:
    """Decodes nothing, but makes each image as a real data set would."""

    def __len__(self):
        return 1 << 20

    def __getitem__(self, index):
        import numpy
        import torch

        pixels = numpy.random.default_rng(index).integers(256, size=(3, 224, 224), dtype="uint8")
        return torch.from_numpy(pixels).float() / 255


def train_on_request(side, batch):
    """For each line of input, takes a step and prints its seconds and its loss."""
    import timm
    import torch

    torch.set_num_threads(2)
    torch.manual_seed(0)
    model = timm.create_model("resnet50")
    batches = iter(torch.utils.data.DataLoader(Images(), batch, num_workers=WORKERS))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)

    def step():
        loss = model(next(batches)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    for _ in sys.stdin:
        start = time.perf_counter()
        with block_for(side):
            loss = step()
        print(time.perf_counter() - start, loss, flush=True)


def compare(sides, rounds, batch):
    """Each side has a process, since some watch all of theirs. They take turns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        memray = [*PYTHON, "-m", "memray", "run", "--quiet", "--output", f"{folder}/memray"]
        workers, seconds = {}, {side: [] for side in sides}
        for side in sides:
            launcher = {"run": RUN, "memray": memray}.get(side, PYTHON)
            command = [*launcher, __file__, "--worker", side, "--batch", str(batch)]
            log = stack.enter_context(open(f"{folder}/{side}.log", "w"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            workers[side] = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

        def step(side):
            print(file=workers[side].stdin, flush=True)
            if not (answer := workers[side].stdout.readline().split()):
                raise SystemExit(Path(folder, f"{side}.log").read_text())
            return float(answer[0]), answer[1]

        for side in sides:
            step(side)  # waits until it has loaded
        for _ in range(rounds):
            losses = set()
            for side in random.sample(sides, len(sides)):
                step(side)
                times, its_losses = zip(*(step(side) for _ in range(STEPS_A_TURN)), strict=True)
                seconds[side] += times
                losses.add(its_losses)
            if len(losses) > 1:
                raise SystemExit(f"The sides got different losses: {losses}")

    plain = seconds["plain"]
    median = statistics.median(plain)
    print(f"\nResNet-50, batch {batch}, {WORKERS} workers: the plain step takes {median:.2f} s")
    print("| Side | Time, median | Quartiles | Time, all steps |\n|---|---|---|---|")
    for side in sides:
        ratios = [a / b for a, b in zip(seconds[side], plain, strict=True)]
        low, middle, high = statistics.quantiles(ratios, method="inclusive")
        overall = sum(seconds[side]) / sum(plain)
        print(f"| {side} | {middle:.3f} | {low:.3f} to {high:.3f} | {overall:.3f} |", flush=True)


def train_for_long(steps):
    """Prints the anonymous memory of the process and its supervisor after each tenth."""
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(10):
        for _ in range(steps // 10):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in (os.getpid(), os.getppid()))
        print(sum(int(text.split("RssAnon:")[1].split()[0]) * 1024 for text in texts))


def watch_for_long(steps):
    command = [*RUN, "--fail-on-leak", __file__, "--worker", "long", "--steps", str(steps)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    sizes = [int(line) for line in result.stdout.split()]
    print(f"\nAnonymous memory in MiB, after each tenth of {steps:,} steps under run:")
    print(", ".join(f"{size / MIB:.1f}" for size in sizes))
    if sizes[-1] - sizes[0] > MOST_GROWTH:
        raise SystemExit("It grew.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="*", choices=SIDES[1:], default=SIDES[1:])
    parser.add_argument("--rounds", type=int, default=8, help="0 leaves the timing out")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1_000_000, help="0 leaves the long run out")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker == "long":
        return train_for_long(options.steps)
    if options.worker:
        return train_on_request(options.worker, options.batch)
    if "memray" in options.sides and not importlib.util.find_spec("memray"):
        print("memray is not installed, so it is left out.")
        options.sides.remove("memray")
    if options.rounds:
        compare(["plain", *options.sides], options.rounds, options.batch)
    if options.steps:
        watch_for_long(options.steps)


if __name__ == "__main__":
    main()
