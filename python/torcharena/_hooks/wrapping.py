"""Puts a function around another."""

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

_originals: dict[tuple[object, str], Function] = {}


def wrap(owner: object, name: str, around: Function) -> None:
    """`around` gets the original, then the arguments. Doing it again still leaves one wrapper."""
    original = _originals.setdefault((owner, name), getattr(owner, name))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
