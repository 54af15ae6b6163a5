"""One piece of advice."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ... import _native as native
from ..._lines import Line


@dataclass(frozen=True)
class Advice:
    kind: str
    text: str
    line: Line | None
    # The estimated fall of the device's peak, if only this is done.
    saves_bytes: int
    changes_results: bool
    device: str = "cpu"

    @property
    def heading(self) -> str:
        device = "" if self.device == "cpu" else f" on {self.device}"
        return f"Saves about {native.format_size(self.saves_bytes)}{device}"


def text_lines(advice: Iterable[Advice]) -> Iterator[str]:
    for it in advice:
        yield f"  {it.heading}" + (f"  {it.line}  {it.line.source}".rstrip() if it.line else "")
        yield f"    {it.text}"
