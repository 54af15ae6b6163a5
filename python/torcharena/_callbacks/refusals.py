"""Adds advice to an out-of-memory error."""

from collections.abc import Mapping
from typing import Any

from .._report import advice
from .._report.text import printable

HEADING = "What would help:"
MOST_ADVICE = 3


def advise_on_refusal(error: BaseException, traces: list[Mapping[str, Any]]) -> None:
    if any(str(note).startswith(HEADING) for note in getattr(error, "__notes__", ())):
        return
    if pieces := advice.for_block(trace for trace in traces if trace["ends_in_refusal"]):
        lines = [HEADING, *advice.text_lines(pieces[:MOST_ADVICE])]
        error.add_note("\n".join(map(printable, lines)))
