"""Connects the extension, then gathers the public names that need it."""

from . import _extension, _host  # noqa: F401  # the first checks torch before the second imports it
from ._arena import arena, is_released, keep, release, stats, trim, unscoped
from ._handles import Owned, Resource, own
from ._leak_check import leak_check

__all__ = [
    "Owned",
    "Resource",
    "arena",
    "is_released",
    "keep",
    "leak_check",
    "own",
    "release",
    "stats",
    "trim",
    "unscoped",
]

_host.connect()
