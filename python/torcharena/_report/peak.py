"""Where the memory went: the peak by line, module and role, and each line's bytes over time."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar

from .. import _native as native
from .._lines import Line
from .gpus import Gpu
from .thresholds import MIB

_Key = TypeVar("_Key", bound=Hashable)

Role = Literal["parameter", "optimizer", "gradient", "activation", "other"]

MOST_LINES = 8
MOST_PROFILES = 4


@dataclass(frozen=True)
class PeakRow:
    """The storages that share a device, a line of birth, a module and a role."""

    device: str
    bytes: int
    count: int
    born: Line | None
    module: str | None
    role: Role
    # The innermost line of a library other than torch, where `born` is only the user's call of it.
    library_line: Line | None = None
    # Under `torcharena run`: the process's name, and whether these are weights in a mapped file.
    process: str | None = None
    is_mapped: bool = False


def rows_of(found: Iterable[Any]) -> tuple[PeakRow, ...]:
    return tuple(
        PeakRow(device, size, count, born, module, role, library_line)
        for device, size, count, (born, library_line, module, role) in found
    )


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
    gpus: tuple[Gpu, ...] = ()
    process: str | None = None

    @classmethod
    def of(cls, block: native.Arena) -> Self | None:
        if (found := block._profile()) is None:
            return None
        peak, before, series, spilled, gpus = found
        timelines = tuple(
            Timeline(device, tuple(seconds), {born: tuple(sizes) for born, sizes in tracks})
            for device, seconds, tracks in series
        )
        return cls(rows_of(peak), rows_of(before), timelines, spilled, tuple(map(Gpu.of, gpus)))

    def of_process(self, name: str, mapped: Iterable[PeakRow]) -> Self:
        rows = sorted([*self.peak, *mapped], key=lambda row: -row.bytes)
        return replace(self, peak=tuple(replace(row, process=name) for row in rows), process=name)

    @property
    def where(self) -> str:
        """For a heading, after the device."""
        return "" if self.process in (None, "main") else f" in {self.process}"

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
                size = native.format_size(total(peak))
                yield f"Peak on {device}{self.where}: {size} ({_roles(peak)})"
                yield from largest_lines(peak)
            if before:
                size = native.format_size(total(before))
                yield f"From before the block, on {device}: {size} ({_roles(before)})"
            if moved := self.spilled.get(device):
                size = native.format_size(moved)
                remark = "" if device == "cpu" else ". Checkpointing usually costs less."
                yield f"Spilling moved {size} from {device} to {refuge(device)}{remark}"
            for gpu in self.gpus:
                if gpu.device == device:
                    yield from gpu.text_lines(self.where)


def notable(profiles: Sequence[Profile]) -> list[Profile]:
    """The largest one, and a few that are not much smaller."""
    largest = sorted(profiles, key=lambda it: -total(it.peak))[:MOST_PROFILES]
    return largest[:1] + [
        it for it in largest[1:] if total(it.peak) >= max(total(largest[0].peak) // 10, MIB)
    ]


def refuge(device: str) -> str:
    """Where `spill` moves a device's tensors to."""
    return "a file" if device == "cpu" else "the host"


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


def by_line(rows: Iterable[PeakRow]) -> list[list[PeakRow]]:
    """Rows that differ only in their module are shown as one."""
    return list(
        by(lambda row: (row.born, row.library_line, row.role, row.is_mapped), rows).values()
    )


def largest_lines(rows: Iterable[PeakRow], has_roles: bool = True) -> Iterator[str]:
    groups = by_line(rows)
    shown, rest = groups[:MOST_LINES], groups[MOST_LINES:]
    cells = [
        (
            native.format_size(total(part)),
            (part[0].role + " (mapped)" * part[0].is_mapped) * has_roles,
            str(part[0].born or "unknown"),
            modules(part),
        )
        for part in shown
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for (size, *texts), (row, *_) in zip(cells, shown, strict=True):
        columns = [text.ljust(width) for text, width in zip(texts, widths[1:], strict=True)]
        columns.append(row.born.source if row.born else "")
        yield "  ".join([f"  {size:>{widths[0]}}", *filter(None, columns)]).rstrip()
        if inner := row.library_line:
            place = f"{os.path.basename(inner.file)}:{inner.number}"
            yield f"  {'':{widths[0]}}    in {place}  {inner.source}".rstrip()
    if rest:
        size = native.format_size(sum(map(total, rest)))
        yield f"  {size:>{widths[0]}}  in {len(rest)} more"
