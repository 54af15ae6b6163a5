"""Warnings that point at the user's line."""

import functools
import sys
import warnings

from .._errors import ArenaWarning
from .._lines import Line, rank, rank_prefix


def warn_at(warning: Warning, line: Line) -> None:
    """Attributes the warning to the user's line, so that filters by module and line work."""
    file, number, _ = line
    for name, module in list(sys.modules.items()):
        if type(module) is type(sys) and vars(module).get("__file__") == file:
            warnings.warn_explicit(warning, type(warning), file, number, name)
            return
    warnings.warn_explicit(warning, type(warning), file, number)


_warned: set[Line] = set()


def warn_once(text: str, line: Line) -> None:
    if line not in _warned:
        _warned.add(line)
        warn_at(ArenaWarning(rank_prefix(rank()) + text), line)


@functools.cache
def warn_of_being_off(what: str, line: Line) -> None:
    text = f"TORCHARENA=off is set, so this {what} does nothing."
    warn_at(ArenaWarning(rank_prefix(rank()) + text), line)
