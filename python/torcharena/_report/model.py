"""What a report holds."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from .. import _native as native
from .._lines import Line
from .advice import Advice
from .job import Job
from .peak import PeakRow, Profile
from .thresholds import LEAST_LISTED_BYTES

Kind = Literal["leak", "state", "live"]
Members = Literal["tensors", "arrays", "objects"]
# What a report says of its groups: a check's verdict, a watch's, or that of no verdict at all.
# A report that has only "measured" took no census, so it has no groups.
Outcome = Literal["leaked", "grew", "alive", "added", "measured"]

_PINNED_BY = {
    native.PinnedBy.VIEW: "view",
    native.PinnedBy.NUMPY: "numpy",
    native.PinnedBy.GRAD: "grad",
    native.PinnedBy.GRAPH: "graph",
}
_MEMBERS: dict[native.Members, Members] = {
    native.Members.TENSORS: "tensors",
    native.Members.ARRAYS: "arrays",
    native.Members.OBJECTS: "objects",
}


@dataclass(frozen=True, kw_only=True)
class Group:
    """Survivors that share a device, a line of birth and a kind of holder."""

    kind: Kind
    born: Line | None
    holder: str | None
    count: int
    direct_bytes: int
    pinned_count: int = 0
    pinned_bytes: int = 0
    pinned_by: str | None = None
    pinned_born: Line | None = None
    bytes_per_pass: int | None = None
    stack: tuple[Line, ...] = ()
    remedy: str | None
    device: str
    graph_nodes: int = 0
    # It may have grown after it was last seen, or has tensors whose bytes cannot be told.
    is_lower_bound: bool = False
    members: Members = "tensors"
    # It is no leak, but is still growing towards a bound.
    is_filling: bool = False
    # Under `torcharena run`, the name of the process that it is in.
    process: str | None = None

    @classmethod
    def of(cls, found: native.Finding, kind: Kind | None = None, remedy: str | None = None) -> Self:
        return cls(
            kind=kind or ("state" if found.is_state else "live"),
            born=found.born,
            holder=str(found.holder) if found.holder else None,
            count=found.count,
            direct_bytes=found.direct_bytes,
            pinned_count=found.pinned_count,
            pinned_bytes=found.pinned_bytes,
            pinned_by=_PINNED_BY[found.pinned_by] if found.pinned_by else None,
            pinned_born=found.pinned_born,
            stack=tuple(found.stack),
            remedy=remedy,
            device=found.device,
            graph_nodes=found.graph_nodes,
            is_lower_bound=bool(found.unmeasured),
            members=_MEMBERS[found.members],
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


@dataclass(frozen=True)
class Contents:
    """All that a report shows, in whichever form."""

    title: str
    groups: tuple[Group, ...]
    suppressed: int
    timeline: tuple[tuple[float, int], ...]
    arenas: tuple[ArenaRow, ...]
    rank: int | None
    advice: tuple[Advice, ...] = ()
    # One for each process.
    _profiles: tuple[Profile, ...] = ()
    _outcome: Outcome = "leaked"
    _hidden: tuple[Group, ...] = ()
    # By device, the bytes in arenas' accounts that only native code knows of.
    _unseen: tuple[tuple[str, int], ...] = ()
    _resident_growth: int | None = None
    _job: Job | None = None
    # What NumPy's arrays were at their peak in each process.
    _arrays: tuple[PeakRow, ...] = ()

    @property
    def peak(self) -> Sequence[PeakRow]:
        """What was alive at each device's peak, largest first. Empty without a profile."""
        return tuple(row for profile in self._profiles for row in profile.peak)

    @property
    def leaks(self) -> tuple[Group, ...]:
        return self._of_kind("leak")

    @property
    def _large_arrays(self) -> list[PeakRow]:
        return [row for row in self._arrays if row.bytes >= LEAST_LISTED_BYTES]

    def _of_kind(self, kind: Kind) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.kind == kind)
