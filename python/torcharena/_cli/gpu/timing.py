"""Times one training step in each way of saving its activations' memory."""

import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ... import _api as api
from ..._loader.extension import native
from ..probes import expect
from .double import IS_DOUBLE

LAYERS, WIDTH, MOST_SAVED_BYTES = 12, 1024, 2 << 30
# A layer saves its input, and twice the four times as wide middle.
SAVED_BY_ROW = LAYERS * 9 * WIDTH * 4
# Spilling learns from the first, and pins its memory then.
WARM_UP_STEPS, TIMED_STEPS = 2, 3


def _layer() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def _measure(step: Callable[[], object]) -> tuple[float, int]:
    """The median seconds, and the peak above what was there before."""
    seconds = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP_STEPS:]), torch.cuda.max_memory_allocated() - before


def results() -> Iterator[tuple[str, str]]:
    with torch.device("cuda"):
        model = nn.Sequential(*(_layer() for _ in range(LAYERS)))
    weights = list(model.parameters())
    # They stay, so that a step's memory is that of its activations.
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    torch.cuda.empty_cache()
    rows = min(MOST_SAVED_BYTES, torch.cuda.mem_get_info()[0] // 2) // SAVED_BY_ROW
    batch = torch.randn(rows, WIDTH, device="cuda")

    def plain() -> None:
        model.zero_grad(set_to_none=False)
        model(batch).sum().backward()

    def spilled() -> None:
        with api.arena(limit={"cuda": limit}, spill=True):
            plain()

    def checkpointed() -> None:
        model.zero_grad(set_to_none=False)
        hidden = batch
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        torch.autograd.backward(hidden.sum())

    def on_cpu() -> None:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            plain()

    def gradients() -> list[torch.Tensor]:
        return [weight.grad.cpu() for weight in weights if weight.grad is not None]

    def describe(seconds: float, peak: int) -> str:
        speed = f"{seconds * 1000:.1f} ms, {seconds / base:.2f} of plain"
        return f"peak {native.format_size(peak)}, {'not timed' if IS_DOUBLE else speed}"

    base, plain_peak = _measure(plain)
    # Room for a quarter of the activations, beside all that a step needs for a moment.
    limit, expected = plain_peak - rows * SAVED_BY_ROW * 3 // 4, gradients()
    yield "step", f"{LAYERS} feed-forward layers of width {WIDTH}, {rows} rows, float32"
    yield "plain", describe(base, plain_peak)
    yield "spill=True", describe(*_measure(spilled))
    if not IS_DOUBLE:
        expect(all(map(torch.equal, gradients(), expected)), "a model's gradients keep their bits")
    yield "checkpointing", describe(*_measure(checkpointed))
    yield "save_on_cpu", describe(*_measure(on_cpu))
