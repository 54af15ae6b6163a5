"""Source lines, and warnings that point at them."""

import linecache
import os
import sys
import warnings
from typing import NamedTuple

from ._errors import ArenaWarning

RawLine = tuple[str, int, str]


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        try:
            file = self.file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
        except OSError:
            file = self.file
        return f"{file}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def line_table(*rows: tuple[str, RawLine | None]) -> list[str]:
    """Aligned rows of label, place and source. Rows without a line are left out."""
    known = [(label, Line(*line)) for label, line in rows if line]
    width = max((len(str(line)) for _, line in known), default=0)
    return [f"  {label:<9} {line!s:<{width}}   {line.source}".rstrip() for label, line in known]


def rank() -> int | None:
    """This process's rank, in a distributed job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    value = os.environ.get("RANK", "")
    return int(value) if value.isdecimal() and "WORLD_SIZE" in os.environ else None


def rank_prefix(number: int | None) -> str:
    return "" if number is None else f"[rank {number}] "


def warn_at(warning: Warning, line: RawLine) -> None:
    """Attributes the warning to the user's line, so that filters by module and line work."""
    file, number, _ = line
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and vars(module).get("__file__") == file:
            warnings.warn_explicit(warning, type(warning), file, number, name)
            return
    warnings.warn_explicit(warning, type(warning), file, number)


_warned: set[RawLine] = set()


def warn_once(text: str, line: RawLine) -> None:
    if line not in _warned:
        _warned.add(line)
        warn_at(ArenaWarning(rank_prefix(rank()) + text), line)
