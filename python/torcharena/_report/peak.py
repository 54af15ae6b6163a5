"""Where the memory went: the peak by line, module and role, and each line's bytes over time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

from .._lines import Line
from .._loader.extension import native

_Key = TypeVar("_Key", bound=Hashable)

Role = Literal["parameter", "optimizer", "gradient", "activation", "other"]

MOST_LINES = 8


@dataclass(frozen=True)
class PeakRow:
    """The storages that share a device, a line of birth, a module and a role."""

    device: str
    bytes: int
    count: int
    born: Line | None
    module: str | None
    role: Role


@dataclass(frozen=True)
class Timeline:
    """One device's bytes by line, at the highest moment of each interval of time."""

    device: str
    # When each interval ended. The first began at zero.
    seconds: tuple[float, ...]
    tracks: dict[Line | None, tuple[int, ...]]


@dataclass(frozen=True)
class Profile:
    peak: tuple[PeakRow, ...]
    # What was alive as the block began. It is no part of the peak.
    before: tuple[PeakRow, ...]
    timelines: tuple[Timeline, ...]
    # By device, the bytes that `spill` moved out. A tensor that moved twice counts twice.
    spilled: Mapping[str, int]

    @classmethod
    def of(cls, block: native.Arena) -> Self | None:
        def line(born: tuple[str, int, str] | None) -> Line | None:
            return born and Line(*born)

        def rows(found: Iterable[Any]) -> tuple[PeakRow, ...]:
            return tuple(PeakRow(**row | {"born": line(row["born"])}) for row in found)

        if (found := block._profile()) is None:
            return None
        timelines = tuple(
            Timeline(
                it["device"],
                tuple(it["seconds"]),
                {line(born): tuple(sizes) for born, sizes in it["tracks"]},
            )
            for it in found["timelines"]
        )
        return cls(rows(found["peak"]), rows(found["before"]), timelines, found["spilled"])

    @property
    def devices(self) -> list[str]:
        """GPUs first, since their memory is the scarcer."""
        names = {row.device for row in self.peak + self.before}
        return sorted(names, key=lambda name: (name == "cpu", len(name), name))

    def summary(self) -> str:
        peaks = [(device, total(on(device, self.peak))) for device in self.devices]
        parts = [f"{native.format_size(size)} on {device}" for device, size in peaks if size]
        return f"a peak of {' and '.join(parts)}." if parts else "nothing was allocated."

    def text_lines(self) -> Iterator[str]:
        for number, device in enumerate(self.devices):
            peak, before = on(device, self.peak), on(device, self.before)
            if number:
                yield ""
            if peak:
                yield f"Peak on {device}: {native.format_size(total(peak))} ({_roles(peak)})"
                yield from _largest_lines(peak)
            if before:
                size = native.format_size(total(before))
                yield f"From before the block, on {device}: {size} ({_roles(before)})"
            if moved := self.spilled.get(device):
                size = native.format_size(moved)
                yield f"Spilling moved {size} from {device} to {refuge(device)}"

    def json_fields(self) -> dict[str, Any]:
        return {"peak": self.peak, "before": self.before, "spilled_bytes": dict(self.spilled)}


def refuge(device: str) -> str:
    """Where `spill` moves a device's tensors to."""
    return "a file" if device == "cpu" else "host memory"


def on(device: str, rows: Iterable[PeakRow]) -> list[PeakRow]:
    return [row for row in rows if row.device == device]


def total(rows: Iterable[PeakRow]) -> int:
    return sum(row.bytes for row in rows)


def by(key: Callable[[PeakRow], _Key], rows: Iterable[PeakRow]) -> dict[_Key, list[PeakRow]]:
    """Largest first."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(sorted(groups.items(), key=lambda item: -total(item[1])))


def modules(rows: list[PeakRow]) -> str:
    """Names the module that holds the most, and counts the others."""
    names = [name for name in by(lambda row: row.module, rows) if name]
    if len(names) < 2:
        return "".join(names)
    return f"{names[0]} and {len(names) - 1} more"


def _roles(rows: list[PeakRow]) -> str:
    roles = by(lambda row: row.role, rows).items()
    return ", ".join(f"{native.format_size(total(part))} {role}" for role, part in roles)


def _largest_lines(rows: list[PeakRow]) -> Iterator[str]:
    groups = list(by(lambda row: (row.born, row.role), rows).items())
    shown, rest = groups[:MOST_LINES], groups[MOST_LINES:]
    cells = [
        (native.format_size(total(part)), role, str(born or "unknown"), modules(part))
        for (born, role), part in shown
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for (size, role, place, names), ((born, _), _) in zip(cells, shown, strict=True):
        start = f"  {size:>{widths[0]}}  {role:<{widths[1]}}  {place:<{widths[2]}}"
        columns = (start, names.ljust(widths[3]), born.source if born else "")
        yield "  ".join(filter(None, columns)).rstrip()
    if rest:
        size = native.format_size(sum(total(part) for _, part in rest))
        yield f"  {size:>{widths[0]}}  in {len(rest)} more"
