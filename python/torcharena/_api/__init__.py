"""Connects the extension, then gathers the public names that need it."""

from .._loader import extension  # checks torch before anything else imports it

# isort: split
from .._report.report import Report
from . import host
from .blocks import (
    ArenaStats,
    ProcessStats,
    arena,
    is_released,
    keep,
    release,
    stats,
    trim,
    unscoped,
)
from .budget import Budget
from .handles import Owned, Resource, Shared, Ticket, own, share
from .inspection import snapshot, why_alive
from .leaks import leak_check
from .memory import set_memory_limit

__all__ = [
    "ArenaStats",
    "Budget",
    "Owned",
    "ProcessStats",
    "Report",
    "Resource",
    "Shared",
    "Ticket",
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

__version__ = extension.native.VERSION

host.connect()
