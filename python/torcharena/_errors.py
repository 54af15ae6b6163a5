"""Errors and warnings. They need neither torch nor the extension."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._report.report import Report


class ArenaError(RuntimeError):
    """The base class of torcharena's errors, and a `RuntimeError`.

    It is also raised directly: for an arena that is entered twice, a limit that cannot be
    enforced, or a feature whose hook does not work with this torch.
    """

    __module__ = "torcharena"


class ReleasedError(ArenaError):
    """A released tensor, a closed handle or a freed autograd graph was used.

    To use a tensor after its arena has ended, pass it to `keep()` inside the block.
    """

    __module__ = "torcharena"


class OwnershipError(ArenaError):
    """Something would have had two owners.

    Raised by a second `own`, `share` or `claim`, and by `release` or `adopt` of what an open
    handle owns.
    """

    __module__ = "torcharena"


class WrongThreadError(ArenaError):
    """A handle was used on another thread, while its own thread is still alive.

    Raised by `value`, `address`, `close()` and `transfer()`. Call `transfer()` on its own thread.
    """

    __module__ = "torcharena"


class LeakError(ArenaError):
    """A tensor created in `leak_check()` outlived it. `report` says which, and what holds it."""

    __module__ = "torcharena"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


class ArenaWarning(UserWarning):
    """The base class of torcharena's warnings, which are shown by default.

    It is also used directly: by dry runs, for limits and checks under `TORCHARENA=off`, and for
    weights that cannot be released.
    """

    __module__ = "torcharena"


class LeakWarning(ArenaWarning):
    """Memory grows with each iteration of a loop around an arena. `report` says what holds it."""

    __module__ = "torcharena"

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report
