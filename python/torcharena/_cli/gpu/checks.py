"""Each check raises if it fails. Values travel by copies alone, which the test double can do."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ... import _api as api
from ..probes import MIB, expect, raises
from . import double

LAYERS, LAYER_BYTES = 16, 12 * MIB
SAVED_BYTES = LAYERS * LAYER_BYTES
# About a millisecond, so that a side stream is behind the host.
DELAY_CYCLES = 2_000_000

_runs_out = functools.partial(raises, torch.OutOfMemoryError)


def _on_gpu(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def _in_use(moment: str = "current") -> int:
    stats = torch.cuda.memory_stats()
    # cudaMallocAsync counts no requests.
    return int(stats[f"requested_bytes.all.{moment}"] or stats[f"allocated_bytes.all.{moment}"])


class _Layer(torch.autograd.Function):
    """Has a side stream write what it saves. In backward, that is copied to `gradient`."""

    @staticmethod
    def forward(
        ctx: Any, link: torch.Tensor, value: torch.Tensor, gradient: torch.Tensor, side: Any
    ) -> torch.Tensor:
        saved, ctx.side, ctx.gradient = torch.empty_like(value), side, gradient
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(DELAY_CYCLES)
            saved.copy_(value)
        ctx.save_for_backward(saved)
        return link.clone()

    @staticmethod
    def backward(ctx: Any, *links: torch.Tensor) -> Any:
        torch.cuda.current_stream().wait_stream(ctx.side)
        ctx.gradient.copy_(*ctx.saved_tensors)
        return *links, None, None, None


class _Step:
    def __init__(self) -> None:
        self._values = torch.randn(LAYERS, LAYER_BYTES // 4)
        self._on_gpu, self._gradients = self._values.cuda(), torch.zeros_like(self._values).cuda()
        self._side = torch.cuda.Stream()

    def forward(self) -> torch.Tensor:
        link = torch.empty((), device="cuda", requires_grad=True)
        for value, gradient in zip(self._on_gpu, self._gradients, strict=True):
            link = _Layer.apply(link, value, gradient, self._side)
        return link

    def run(self) -> None:
        torch.autograd.backward(self.forward())

    def check_gradients(self) -> None:
        expect(torch.equal(self._gradients.cpu(), self._values), "the gradients have the same bits")
        self._gradients.copy_(torch.zeros_like(self._values))


def _counts() -> str:
    _on_gpu(1)
    torch.cuda.reset_peak_memory_stats()
    before = _in_use()
    with api.arena(release="none") as block:
        held = [_on_gpu(512 * size) for size in (1, 3, 2049, 50_000)]
        _on_gpu(7 * MIB)
        del held[1]
    ours = block.stats_on("cuda")
    expect(ours.live_bytes == _in_use() - before, "an arena's live bytes are torch's")
    expect(ours.peak_bytes == _in_use("peak") - before, "an arena's peak is torch's")
    return "live and peak bytes equal torch's"


def _limits() -> str:
    step = _Step()
    before = _in_use()
    with api.arena(limit={"cuda": SAVED_BYTES // 2}):
        expect(not _runs_out(lambda: _on_gpu(SAVED_BYTES // 2)), "a limit admits what fits")
        expect(_runs_out(step.run), "a limit refuses a step that is too large")
    expect(_in_use() == before, "a refused step leaves no memory behind")
    return "a step over its limit is refused, and leaves nothing"


def _side_streams() -> str:
    step = _Step()
    # The later passes copy ahead, and the last has to use a file.
    for on_cpu in None, None, SAVED_BYTES // 4:
        with api.arena(limit={"cuda": SAVED_BYTES // 4, "cpu": on_cpu}, spill=True):
            step.run()
        step.check_gradients()
    return "spilling to pinned memory and to a file gives the same gradients"


@contextlib.contextmanager
def _card_with_room_for(size: int) -> Iterator[None]:
    """Torch fails then as it does on a full card, and other programs keep their share of it."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _full_card() -> str:
    step = _Step()
    with _card_with_room_for(SAVED_BYTES // 2):
        expect(_runs_out(step.run), "the step is too large for what is left of the card")
        with api.arena(spill=True):
            expect(not _runs_out(step.run), "a step spills when the card is full")
    step.check_gradients()
    return "a step that runs out of memory fits with spill=True"


def _graph_capture() -> str:
    step, graph = _Step(), torch.cuda.CUDAGraph()
    with api.arena(limit={"cuda": SAVED_BYTES // 4}, spill=True):
        link = step.forward()
        with torch.cuda.graph(graph):
            is_refused = _runs_out(lambda: _on_gpu(2 * LAYER_BYTES))
            static = _on_gpu(512).zero_()
        torch.autograd.backward(link)
    expect(is_refused, "nothing spills during a capture")
    expect(not api.is_released(static), "a tensor that a graph uses is not released")
    graph.replay()
    step.check_gradients()
    return "a capture survives beside spilling, and keeps its tensors"


CHECKS = {
    "counts": _counts,
    "limits": _limits,
    "side streams": _side_streams,
    "full card": _full_card,
    "graph capture": _graph_capture,
}


def run(name: str) -> str:
    """Returns what it has shown."""
    double.put_work_off()
    return CHECKS[name]()
