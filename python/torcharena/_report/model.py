"""What a report holds."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from .._lines import Line, RawLine, rank

JSON_VERSION = 1

Kind = Literal["leak", "state", "live"]
History = tuple[Sequence[tuple[float, int]], Sequence[tuple[Any, ...]]]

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
    def of(cls, found: dict[str, Any], kind: Kind) -> Self:
        return cls(
            kind=kind,
            born=_line(found["born"]),
            holder=found["holder"],
            count=found["count"],
            direct_bytes=found["direct_bytes"],
            pinned_count=found["pinned_count"],
            pinned_bytes=found["pinned_bytes"],
            pinned_by=found["via"],
            pinned_born=_line(found["pinned_born"]),
            bytes_per_pass=found["bytes_per_pass"],
            stack=tuple(Line(*line) for line in found["stack"]),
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


@dataclass(frozen=True)
class Report:
    """Groups of live tensors, largest first. `str()` gives it as text."""

    title: str
    groups: tuple[Group, ...]
    suppressed: int
    timeline: tuple[tuple[float, int], ...]
    arenas: tuple[ArenaRow, ...]
    rank: int | None

    @classmethod
    def of(
        cls,
        title: str,
        groups: Iterable[Group],
        suppressions: Suppressions | None = None,
        history: History = ((), ()),
    ) -> Self:
        ordered = sorted(groups, key=lambda group: -group.total_bytes)
        hidden = suppressions.hide if suppressions else lambda group: False
        shown = tuple(group for group in ordered if group.kind != "leak" or not hidden(group))
        timeline, rows = history
        arenas = tuple(
            ArenaRow(Line(*line), _line(parent), name, passes, born, released, kept, escaped, peak)
            for line, parent, name, passes, (born, released, kept, escaped, _, peak) in rows
        )
        return cls(title, shown, len(ordered) - len(shown), tuple(timeline), arenas, rank())

    @property
    def leaks(self) -> tuple[Group, ...]:
        return self._of_kind("leak")

    def _of_kind(self, kind: Kind) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.kind == kind)

    def __str__(self) -> str:
        from .text import render

        return render(self)

    def to_html(self) -> str:
        """One page that needs no other file."""
        from .page import render

        return render(self)

    def to_json(self) -> str:
        """Later releases may add fields. Any other change raises `version`."""
        summary = {
            "count": sum(group.count for group in self.leaks),
            "direct_bytes": sum(group.direct_bytes for group in self.leaks),
            "pinned_bytes": sum(group.pinned_bytes for group in self.leaks),
            "suppressed_groups": self.suppressed,
        }
        document = {
            "version": JSON_VERSION,
            "title": self.title,
            "rank": self.rank,
            "summary": summary,
            "groups": [_plain({**vars(group), "remedy": group.remedy}) for group in self.groups],
            "arenas": [_plain(vars(row)) for row in self.arenas],
            "timeline": [{"seconds": time, "bytes": size} for time, size in self.timeline],
        }
        return json.dumps(document, indent=2)


def _line(line: RawLine | None) -> Line | None:
    return Line(*line) if line else None


def _plain(value: Any) -> Any:
    if isinstance(value, Line):
        place = {"file": value.file, "line": value.number}
        return {**place, "function": value.function, "source": value.source}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value
