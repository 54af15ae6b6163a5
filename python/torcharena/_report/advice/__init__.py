"""What to change so that a peak falls, and by how much."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..thresholds import LEAK_BYTES, LEAST_SAVED_SHARE
from . import tensors
from .lives import Trace
from .model import Advice, text_lines

__all__ = ["Advice", "Trace", "for_block", "is_worthwhile", "largest_first", "text_lines"]


def is_worthwhile(advice: Advice, peak: int) -> bool:
    return advice.saves_bytes >= max(LEAST_SAVED_SHARE * peak, LEAK_BYTES)


def largest_first(advice: Iterable[Advice]) -> tuple[Advice, ...]:
    return tuple(sorted(advice, key=lambda it: -it.saves_bytes))


def for_block(traces: Iterable[Mapping[str, Any]]) -> tuple[Advice, ...]:
    """For one arena, from the extension's facts."""
    return largest_first(
        advice
        for trace in (Trace.of(facts, is_cut_short=False) for facts in traces)
        for advice in tensors.for_trace(trace)
        if is_worthwhile(advice, trace.peak)
    )
