"""Scoped tensor lifetimes, pooled memory and leak reports for PyTorch."""

import typing as _typing

from ._errors import (
    ArenaError,
    ArenaWarning,
    LeakError,
    LeakWarning,
    OwnershipError,
    ReleasedError,
    WrongThreadError,
)
from ._loader import checks as _checks

__all__ = [
    "ArenaError",
    "ArenaStats",
    "ArenaWarning",
    "Budget",
    "LeakError",
    "LeakWarning",
    "Owned",
    "OwnershipError",
    "ProcessStats",
    "ReleasedError",
    "Report",
    "Resource",
    "Shared",
    "Ticket",
    "WrongThreadError",
    "__version__",
    "arena",
    "is_released",
    "keep",
    "leak_check",
    "own",
    "release",
    "set_memory_limit",
    "share",
    "snapshot",
    "stats",
    "trim",
    "unscoped",
    "why_alive",
]

if _typing.TYPE_CHECKING or not _checks.is_command_line():
    from ._api import (
        ArenaStats,
        Budget,
        Owned,
        ProcessStats,
        Report,
        Resource,
        Shared,
        Ticket,
        __version__,
        arena,
        is_released,
        keep,
        leak_check,
        own,
        release,
        set_memory_limit,
        share,
        snapshot,
        stats,
        trim,
        unscoped,
        why_alive,
    )
else:
    # `torcharena doctor` must start even where the extension cannot load.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _api

        return getattr(_api, name)


def load_ipython_extension(shell: _typing.Any) -> None:
    """Makes `%load_ext torcharena` define the `%%arena` cell magic."""
    from ._integrations.ipython import register

    register(shell)
