"""Reads what a comparison needs from a JSON report of any release."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import schema


class Place(NamedTuple):
    """A source line as the report recorded it. Its file may be gone, or on another machine."""

    file: str
    number: int
    function: str
    source: str
    # An old line with no counterpart. Another line may have moved to where it was.
    is_gone: bool = False


class Row(NamedTuple):
    device: str
    bytes: int
    born: Place | None
    module: str | None
    role: str


class Group(NamedTuple):
    device: str
    bytes: int
    born: Place | None
    holder: str | None
    is_leak: bool
    is_lower_bound: bool


@dataclass(frozen=True)
class Saved:
    """A report that was saved in `file`."""

    file: str
    # `None` without a profile: in a leak check, a snapshot, or a report of the first release.
    rows: list[Row] | None
    groups: list[Group]
    # The outermost arena's figure, which is all that is known of the peak without a profile.
    cpu_peak: int | None
    suppressed: int
    # The job's peak by kind. `None` unless a release of `run` that measures it wrote the report.
    parts: dict[str, int] | None

    @property
    def devices(self) -> set[str]:
        devices = {row.device for row in self.rows or ()} | {it.device for it in self.groups}
        return devices | {"cpu"} if self.cpu_peak else devices

    @property
    def places(self) -> set[Place]:
        born = [row.born for row in self.rows or ()] + [group.born for group in self.groups]
        return {place for place in born if place}

    def peak_on(self, device: str) -> int | None:
        """`None` if the report does not record it."""
        if self.rows is not None:
            return sum(row.bytes for row in self.rows if row.device == device)
        return self.cpu_peak if device == "cpu" else None


def devices_of(old: Saved, new: Saved) -> list[str]:
    """GPUs first, as in a report."""
    names = old.devices | new.devices or {"cpu"}
    return sorted(names, key=lambda name: (name == "cpu", len(name), name))


def read(file: str) -> Saved:
    """Raises `ValueError`, with the file and the cause."""
    try:
        return _saved(file, _document(Path(file).read_bytes()))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise ValueError(f"cannot read {file}: {error}") from None


def _document(content: bytes) -> Any:
    if not content:
        raise ValueError("it is empty.")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"it is not JSON ({error}). Name a file that --json or to_json() wrote."
        ) from None
    schema.check(document)
    return document


def _saved(file: str, document: dict[str, Any]) -> Saved:
    rows = [
        Row(it["device"], it["bytes"], _place(it["born"]), it["module"], it["role"])
        for it in document.get("peak", ())
    ]
    groups = [
        Group(
            # The first release knew no other device.
            device=it.get("device", "cpu"),
            bytes=it["direct_bytes"] + it["pinned_bytes"],
            born=_place(it["born"]),
            holder=it["holder"],
            is_leak=it["kind"] == "leak",
            is_lower_bound=it.get("is_lower_bound", False),
        )
        for it in document["groups"]
    ]
    cpu_peak = document["arenas"][0]["peak_bytes"] if document["arenas"] else None
    sizes = [sum(row.bytes for row in rows), sum(group.bytes for group in groups), cpu_peak or 0]
    parts = document.get("job", {}).get("parts")
    if max(*sizes, sum((parts or {}).values())) > sys.maxsize:
        raise ValueError("its bytes add up to more than any machine has.")
    # `peak` is also empty without a profile, but then there is no `before`.
    has_profile = bool(rows) or document.keys() >= {"peak", "before"}
    suppressed = document["summary"].get("suppressed_groups", 0)
    return Saved(file, rows if has_profile else None, groups, cpu_peak, suppressed, parts)


def _place(line: dict[str, Any] | None) -> Place | None:
    if line is None:
        return None
    file = line["file"].replace("\\", "/")
    return Place(file, line["line"], line["function"], line["source"])
