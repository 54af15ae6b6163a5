"""What the kernel says of a process. Each function gives `None` once it has ended."""

import re
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40
_FIGURE = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)


class Status(NamedTuple):
    """Resident bytes, with all that it shares. Reading them takes microseconds."""

    anonymous: int
    shared: int
    in_files: int
    highest: int

    @property
    def resident(self) -> int:
        return self.anonymous + self.shared + self.in_files


class Shares(NamedTuple):
    """With each page divided among those who have it. Reading them takes milliseconds."""

    anonymous: int
    shared: int
    in_files: int
    # Of the anonymous bytes, those that no other process has.
    private: int


class Origin(NamedTuple):
    command: str
    parent: int
    is_forked: bool


def status(pid: int) -> Status | None:
    figures = _figures(pid, "status", "RssAnon", "RssShmem", "RssFile", "VmHWM")
    return Status(*figures) if figures else None


def shares(pid: int) -> Shares | None:
    figures = _figures(pid, "smaps_rollup", "Pss_Anon", "Pss_Shmem", "Pss_File", "Private_Dirty")
    return Shares._make([*figures[:3], min(figures[0], figures[3])]) if figures else None


def origin(pid: int) -> Origin | None:
    command, _, rest = _read(pid, "stat").partition(b"(")[2].rpartition(b") ")
    if not (fields := rest.split()):
        return None
    is_forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return Origin(command.decode(errors="replace"), int(fields[1]), is_forked)


def _figures(pid: int, file: str, *names: str) -> list[int] | None:
    found = dict(_FIGURE.findall(_read(pid, file)))
    try:
        return [int(found[name.encode()]) << 10 for name in names]
    except KeyError:
        return None


def _read(pid: int, file: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{file}", "rb", buffering=0) as content:
            return content.read()
    except OSError:
        return b""
