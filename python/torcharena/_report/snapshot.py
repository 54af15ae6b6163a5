"""A report of every live tensor, which can be subtracted from a later one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .._loader.extension import native
from .growth import paired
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
        report = cls.of("torcharena: live tensors", map(_group, census[0]), unseen=unseen)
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


def _group(found: native.Finding) -> Group:
    return Group.of(found, "state" if found.is_state else "live")


def _added(before: list[native.Finding], now: list[native.Finding]) -> Iterator[Group]:
    """Each group's new storages, less those that they replaced. Moving one adds nothing."""
    old, new = _sizes(before), _sizes(now)
    were_replaced = set()
    for earlier, found in paired(before, now):
        count, direct, pinned, pinned_count = _figures(found, old, new)
        nodes = found.graph_nodes - (earlier.graph_nodes if earlier else 0)
        if earlier and id(earlier) not in were_replaced:
            were_replaced.add(id(earlier))
            lost = _figures(earlier, new, old)
            count, direct = count - lost[0], direct - lost[1]
            pinned, pinned_count = pinned - lost[2], pinned_count - lost[3]
        # Bytes may have passed from direct to pinned, or back.
        total = direct + pinned
        pinned = min(max(pinned, 0), max(total, 0))
        if total > 0 or (earlier and nodes > 0):
            yield replace(
                _group(found),
                count=max(count, 1),
                direct_bytes=max(total - pinned, 0),
                pinned_bytes=pinned,
                pinned_count=max(pinned_count, 1) if pinned else 0,
                pinned_by=_group(found).pinned_by if pinned else None,
                graph_nodes=max(nodes, 0),
            )


def _sizes(findings: Iterable[native.Finding]) -> Counter[int]:
    sizes = Counter[int]()
    for found in findings:
        for storage, _, direct, pinned in found.storages:
            sizes[storage] += direct + pinned
    return sizes


def _figures(
    found: native.Finding, other: Counter[int], own: Counter[int]
) -> tuple[int, int, int, int]:
    """Count, direct bytes, pinned bytes and pinned count of what the `other` census lacks."""
    holders, direct_bytes, pinned_bytes, pinned_count = set(), 0, 0, 0
    for storage, holder, direct, pinned in found.storages:
        # A storage that was resized is in both.
        if (extra := own[storage] - other[storage]) > 0:
            holders.add(holder)
            direct_bytes += direct * extra // own[storage]
            pinned_bytes += pinned * extra // own[storage]
            pinned_count += pinned > 0
    return len(holders), direct_bytes, pinned_bytes, pinned_count
