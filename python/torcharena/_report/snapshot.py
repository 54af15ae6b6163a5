"""A report of every live tensor, which can be subtracted from a later one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .. import _native as native
from .model import Group
from .report import Report


@dataclass(frozen=True, repr=False)
class Snapshot(Report):
    # The ids in the findings mean something only while the second part lives, and in this process.
    _census: tuple[list[native.Finding], native.StorageIds] | None = field(
        default=None, compare=False
    )

    @classmethod
    def of_census(
        cls, census: tuple[list[native.Finding], native.StorageIds], unseen: dict[str, int]
    ) -> Self:
        report = cls.of("torcharena: live tensors", map(Group.of, census[0]), unseen=unseen)
        return replace(report, _census=census, _outcome="alive")

    def __sub__(self, earlier: Report) -> Report:
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        if self._census is None or earlier._census is None:
            raise TypeError("a snapshot cannot be subtracted once it has been pickled or copied")
        added = _added(earlier._census[0], self._census[0])
        unseen = Counter(dict(self._unseen)) - Counter(dict(earlier._unseen))
        report = Report.of("torcharena: added between two snapshots", added, unseen=unseen)
        return replace(report, _outcome="added")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_census": None}


def _added(before: list[native.Finding], now: list[native.Finding]) -> Iterator[Group]:
    """Each group's new storages, less those that they replaced. Moving one adds nothing."""
    old, new = _sizes(before), _sizes(now)
    places = {(it.device, it.pattern) for it in now}
    # The shortest path to a container changes with the stack.
    renamed = {(it.device, it.owner): it.pattern for it in now if it.collection}
    lost: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    for found in before:
        device, pattern = found.device, found.pattern
        if (device, pattern) not in places:
            pattern = renamed.get((device, found.owner), pattern)
        lost[device, pattern] += _figures(found, new, old)
    for found in now:
        place, figures = (found.device, found.pattern), _figures(found, old, new)
        added, lost[place] = figures - lost[place], lost[place] - figures
        if added["bytes"] or added["nodes"] or added["unmeasured"]:
            group, pinned = Group.of(found), min(added["pinned_bytes"], added["bytes"])
            yield replace(
                group,
                count=max(added["count"], min(added["unmeasured"], found.count), 1),
                direct_bytes=added["bytes"] - pinned,
                pinned_bytes=pinned,
                pinned_count=max(added["pinned_count"], 1) if pinned else 0,
                pinned_by=group.pinned_by if pinned else None,
                graph_nodes=added["nodes"],
                is_lower_bound=bool(added["unmeasured"]),
            )


def _sizes(findings: Iterable[native.Finding]) -> Counter[int]:
    sizes = Counter[int]()
    for found in findings:
        for storage, _, direct, pinned in found.storages:
            sizes[storage] += direct + pinned
    return sizes


def _figures(found: native.Finding, other: Counter[int], own: Counter[int]) -> Counter[str]:
    """What the `other` census lacks of its storages, and all that has no storage."""
    figures, holders = Counter(nodes=found.graph_nodes, unmeasured=found.unmeasured), set()
    for storage, holder, direct, pinned in found.storages:
        # A storage that was resized is in both.
        if (extra := own[storage] - other[storage]) > 0:
            holders.add(holder)
            figures["bytes"] += (direct + pinned) * extra // own[storage]
            figures["pinned_bytes"] += pinned * extra // own[storage]
            figures["pinned_count"] += pinned > 0
    figures["count"] = len(holders)
    return figures
