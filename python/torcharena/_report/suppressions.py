"""The leaks that a user has asked not to hear of."""

import re
from collections.abc import Iterable

from .model import Group


class Suppressions:
    """Patterns to look for in a group's holder, and in the files and functions of its stack."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        if isinstance(patterns, str):
            patterns = [patterns]
        listed = list(patterns) if isinstance(patterns, Iterable) else [patterns]
        if not all(isinstance(pattern, str) for pattern in listed):
            raise TypeError("suppress must be a string or a list of strings")
        if not all(pattern.strip() for pattern in listed):
            raise ValueError("suppress has an empty pattern, which would hide every leak")
        # Brackets are common in holders, so `*` is the only special character.
        self._patterns = [
            re.compile(".*".join(map(re.escape, pattern.strip().split("*")))) for pattern in listed
        ]

    def hide(self, group: Group) -> bool:
        lines = [line for line in (group.born, *group.stack) if line]
        texts = [group.holder or "", *(f"{line.file}:{line.number}" for line in lines)]
        # A function is matched whole, or a holder's short name would hide all that is under it.
        return any(
            any(map(pattern.search, texts)) or any(pattern.fullmatch(it.function) for it in lines)
            for pattern in self._patterns
        )
