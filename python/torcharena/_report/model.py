"""What a report holds."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from .._lines import Line
from .._loader.extension import native

Kind = Literal["leak", "state", "live"]

_PINNED_BY = {
    native.PinnedBy.VIEW: "view",
    native.PinnedBy.NUMPY: "numpy",
    native.PinnedBy.GRAD: "grad",
    native.PinnedBy.GRAPH: "graph",
}
_REMEDIES = {
    "graph": "It holds an autograd graph. Store .detach() or .item(), or pass free_graphs=True.",
    "view": "A small view pins its whole base. Store a .clone() of it.",
    "numpy": "A NumPy array pins the tensor that it came from. Store a .copy() of it.",
    "grad": "It holds its gradient. Set .grad to None when you are done with it.",
    "cycle": "Its .grad leads back to it through a graph, as after backward(create_graph=True). "
    "Use torch.autograd.grad, set .grad to None, or pass free_graphs=True.",
    "hook": "A hook was never removed. Call .remove() on the handle that registering it returned.",
    "traceback": "A stored exception holds the variables of its frames. "
    "Store its text, or call traceback.clear_frames(error.__traceback__).",
    "native": "No Python variable leads to it. Look for a graph or a hook that is still alive.",
    "plain": "Drop the reference when you are done with it, or keep() it if it is meant to stay.",
}


@dataclass(frozen=True)
class Group:
    """Survivors that share a line of birth and a kind of holder."""

    kind: Kind
    born: Line | None
    holder: str | None
    count: int
    direct_bytes: int
    pinned_count: int
    pinned_bytes: int
    pinned_by: str | None
    pinned_born: Line | None
    bytes_per_pass: int | None
    stack: tuple[Line, ...]

    @classmethod
    def of(cls, found: native.Finding, kind: Kind) -> Self:
        return cls(
            kind=kind,
            born=found.born,
            holder=found.holder,
            count=found.count,
            direct_bytes=found.direct_bytes,
            pinned_count=found.pinned_count,
            pinned_bytes=found.pinned_bytes,
            pinned_by=_PINNED_BY[found.pinned_by] if found.pinned_by else None,
            pinned_born=found.pinned_born,
            bytes_per_pass=found.bytes_per_pass,
            stack=tuple(found.stack),
        )

    @property
    def total_bytes(self) -> int:
        return self.direct_bytes + self.pinned_bytes

    @property
    def remedy(self) -> str | None:
        if self.kind != "leak":
            return None
        if self.holder is None:
            return _REMEDIES["cycle" if self.pinned_by in ("grad", "graph") else "native"]
        if "__traceback__" in self.holder:
            return _REMEDIES["traceback"]
        if re.search(r"_hooks\[", self.holder):
            return _REMEDIES["hook"]
        is_mostly_pinned = self.pinned_by and self.pinned_bytes >= self.direct_bytes
        return _REMEDIES[self.pinned_by if self.pinned_by and is_mostly_pinned else "plain"]


@dataclass(frozen=True)
class ArenaRow:
    """All passes of the arena at one line."""

    line: Line
    parent: Line | None
    name: str | None
    passes: int
    born: int
    released: int
    kept: int
    escaped: int
    peak_bytes: int


class Suppressions:
    """Patterns that are looked for in a group's file, its holder and the files of its stack."""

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
        return any(pattern.search(text) for pattern in self._patterns for text in texts)


class Profile(Protocol):
    """Where the memory went: what each device's peak was made of, and its bytes over time."""

    @property
    def peak(self) -> Sequence[Any]: ...

    def text_lines(self) -> Iterable[str]: ...

    def json_fields(self) -> dict[str, Any]:
        """Fields for the top level of the JSON. Lines, dataclasses and tuples are converted."""


@dataclass(frozen=True)
class Contents:
    """All that a report shows, in whichever form."""

    title: str
    groups: tuple[Group, ...]
    suppressed: int
    timeline: tuple[tuple[float, int], ...]
    arenas: tuple[ArenaRow, ...]
    rank: int | None
    _profile: Profile | None = None

    @property
    def peak(self) -> Sequence[Any]:
        """What was alive at each device's peak, largest first. Empty without a profile."""
        return self._profile.peak if self._profile else ()

    @property
    def leaks(self) -> tuple[Group, ...]:
        return self._of_kind("leak")

    def _of_kind(self, kind: Kind) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.kind == kind)
