"""Errors and warnings. They need neither torch nor the extension."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._report.report import Report


class ArenaError(RuntimeError):
    """The base of this package's errors."""

    __module__ = "torcharena"


class ReleasedError(ArenaError):
    """A released tensor, a closed handle or a freed graph was used."""

    __module__ = "torcharena"


class OwnershipError(ArenaError):
    """Something would have had two owners."""

    __module__ = "torcharena"


class WrongThreadError(ArenaError):
    """A handle was used on a thread other than its own."""

    __module__ = "torcharena"


class LeakError(ArenaError):
    """Something born in `leak_check()` outlived it. `report` says what, and what holds it."""

    __module__ = "torcharena"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class ArenaWarning(UserWarning):
    """The base of this package's warnings, and the class of dry-run warnings."""

    __module__ = "torcharena"


class LeakWarning(ArenaWarning):
    """What the passes of a loop leave behind keeps growing."""

    __module__ = "torcharena"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
