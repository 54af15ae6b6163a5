"""What a report holds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

from .._lines import Line
from .._loader.extension import native
from .remedies import remedy

Kind = Literal["leak", "state", "live"]
# What a report says of its groups: a check's verdict, a watch's, or that of no verdict at all.
# A report that has only "measured" took no census, so it has no groups.
Outcome = Literal["leaked", "grew", "alive", "added", "measured"]

_PINNED_BY = {
    native.PinnedBy.VIEW: "view",
    native.PinnedBy.NUMPY: "numpy",
    native.PinnedBy.GRAD: "grad",
    native.PinnedBy.GRAPH: "graph",
}


@dataclass(frozen=True)
class Group:
    """Survivors that share a device, a line of birth and a kind of holder."""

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
    remedy: str | None
    device: str
    graph_nodes: int
    # It may have grown after it was last seen, or has tensors whose bytes cannot be told.
    is_lower_bound: bool = False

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
            bytes_per_pass=None,
            stack=tuple(found.stack),
            remedy=remedy(found) if kind == "leak" else None,
            device=found.device,
            graph_nodes=found.graph_nodes,
            is_lower_bound=bool(found.unmeasured),
        )

    @property
    def total_bytes(self) -> int:
        return self.direct_bytes + self.pinned_bytes


def by_device(groups: Iterable[Group]) -> dict[str, list[Group]]:
    parts: dict[str, list[Group]] = {}
    for group in groups:
        parts.setdefault(group.device, []).append(group)
    return dict(sorted(parts.items()))


def unseen_bytes(charged: Mapping[str, int], findings: Iterable[native.Finding]) -> Counter[str]:
    """What is left of each device's `charged` bytes, once the census has had its share."""
    unseen = Counter(charged)
    for found in findings:
        unseen[found.device] -= found.charged_bytes
    return +unseen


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


class Profile(Protocol):
    """Where the memory went: what each device's peak was made of, and its bytes over time."""

    @property
    def peak(self) -> Sequence[Any]: ...

    def summary(self) -> str: ...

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
    _outcome: Outcome = "leaked"
    _hidden: tuple[Group, ...] = ()
    # By device, the bytes in arenas' accounts that only native code knows of.
    _unseen: tuple[tuple[str, int], ...] = ()
    _resident_growth: int | None = None

    @property
    def peak(self) -> Sequence[Any]:
        """What was alive at each device's peak, largest first. Empty without a profile."""
        return self._profile.peak if self._profile else ()

    @property
    def leaks(self) -> tuple[Group, ...]:
        return self._of_kind("leak")

    def _of_kind(self, kind: Kind) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.kind == kind)
