"""Source lines and ranks, as messages show them."""

import linecache
import os
import sys
from typing import NamedTuple


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        if cell := _notebook_cell(self.file):
            return f"{cell}:{self.number}"
        try:
            file = self.file.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
        except OSError:
            file = self.file
        return f"{file}:{self.number}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def _notebook_cell(file: str) -> str | None:
    """`In[3]`, for the temporary file that IPython named a cell by."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    compiler = getattr(get_shell and get_shell(), "compile", None)
    name_of = getattr(compiler, "format_code_name", None)
    name = name_of and name_of(file)
    return name[1] if name else None


def line_table(*rows: tuple[str, Line | None]) -> list[str]:
    """Aligned rows of label, place and source. Rows without a line are left out."""
    known = [(label, line) for label, line in rows if line]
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
