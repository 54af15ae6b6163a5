"""The memory of all of a job's processes together."""

import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _native as native

# Each with what a reader is told of it, from the steadiest to the least.
PARTS = {
    "libraries": "Python, and the code and tables of its libraries",
    "mapped_files": "files of data that are mapped into memory",
    "other": "Python's objects, and what native code allocates",
    "copied": "pages that forked processes no longer share",
    "numpy": "NumPy's arrays",
    "shared": "shared memory, such as batches from workers",
    "tensors": "CPU tensors and mapped weights, with the pages kept for the next ones",
}
MOST_PROCESSES = 8


@dataclass(frozen=True)
class Paging:
    limit_bytes: int | None = None
    moved_bytes: int = 0
    written_bytes: int = 0
    read_bytes: int = 0
    waited_seconds: float = 0.0

    def sentence(self) -> str | None:
        """`None` if the job has had no limit."""
        size = native.format_size
        limit = f"The memory limit of {size(self.limit_bytes)}" if self.limit_bytes else None
        if not self.moved_bytes:
            return limit and f"{limit} moved nothing to disk."
        return (
            f"{limit or 'A memory limit'} moved {size(self.moved_bytes)} of tensors out, with "
            f"{size(self.written_bytes)} written and {size(self.read_bytes)} read back. "
            f"The job waited {self.waited_seconds:.1f} s for that."
        )


@dataclass(frozen=True)
class ProcessRow:
    pid: int
    name: str
    # As `top` shows it, so with all that it shares.
    peak_bytes: int
    # The most that the job has had because of it, and how much of that was copied from its parent.
    own_bytes: int
    copied_bytes: int


class Moment(NamedTuple):
    seconds: float
    parts: Mapping[str, int]
    # By name. The pages of files are no process's own.
    processes: Mapping[str, int]


@dataclass(frozen=True)
class Job:
    parts: Mapping[str, int]
    # The pages of files at the peak, which the kernel takes back before it kills.
    reclaimable_bytes: int
    mapped_files: Mapping[str, int]
    processes: tuple[ProcessRow, ...]
    least_memory_bytes: int
    timeline: tuple[Moment, ...]
    paging: Paging
    # The signal that ended the program.
    killed_by: int | None
    has_failed: bool
    # The name of a child that ended without a last report, and so was probably killed.
    lost_process: str | None
    # Set if the peak came only as the program was exiting.
    peak_before_exit_bytes: int | None

    @property
    def peak_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def largest_parts(self) -> list[tuple[str, int]]:
        return sorted((it for it in self.parts.items() if it[1]), key=lambda part: -part[1])

    def ending(self) -> str | None:
        if self.killed_by == signal.SIGKILL:
            return (
                "The program was killed by SIGKILL, as the kernel does when memory runs out. "
                "Lines and holders are from shortly before."
            )
        if self.killed_by is None:
            lost = self.lost_process
            return lost and f"{lost} ended without a last report, as a process that is killed does."
        return f"The program was ended by a signal: {signal.strsignal(self.killed_by)}."

    def remarks(self) -> list[str]:
        size = native.format_size
        remarks = [
            f"{size(self.reclaimable_bytes)} of the peak is in files, which the kernel can take "
            "back before it kills.",
            self.paging.sentence(),
            self.peak_before_exit_bytes
            and "The peak came as the program exited, when torch runs through its libraries. "
            f"Before that, it was {size(self.peak_before_exit_bytes)}.",
        ]
        if self.least_memory_bytes < self.peak_bytes * 0.9 and not self.has_failed:
            remarks.append(
                f"It would give the same results under --memory "
                f"{memory_flag(self.least_memory_bytes)}, which moves tensors to disk."
            )
        return [remark for remark in remarks if remark]

    def text_lines(self) -> Iterator[str]:
        size = native.format_size
        yield from filter(None, [self.ending()])
        yield f"The job's peak: {size(self.peak_bytes)}"
        for part, amount in self.largest_parts:
            yield f"  {size(amount):>10}  {part.replace('_', ' '):<12}  {PARTS[part]}"
            if part == "mapped_files":
                largest = list(self.mapped_files.items())[:3]
                yield from (f"  {'':24}  {size(it)} of {path}" for path, it in largest)
        yield from self.remarks()
        if len(self.processes) > 1:
            yield from ("", "Processes, with the most that each added to the job:")
            largest_first = sorted(self.processes, key=lambda it: -it.own_bytes)
            for it in largest_first[:MOST_PROCESSES]:
                copied = f", {size(it.copied_bytes)} of it copied" if it.copied_bytes else ""
                yield f"  {size(it.own_bytes):>10}  {it.name} (pid {it.pid}{copied})"
            if rest := largest_first[MOST_PROCESSES:]:
                yield f"  and {len(rest)} smaller"

    def json_fields(self) -> dict[str, Any]:
        return {
            "peak_bytes": self.peak_bytes,
            **vars(self.paging),
            **{name: it for name, it in vars(self).items() if name not in ("paging", "timeline")},
            "timeline": [{"seconds": it.seconds, "parts": it.parts} for it in self.timeline],
        }


def memory_flag(size: int) -> str:
    return f"{-(-size >> 20)}MiB"
