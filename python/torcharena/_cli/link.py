"""What the processes of `torcharena run` tell its supervisor, and how.

Each message is one connection to a local socket that has no file, so the program is left with no
descriptor of ours. Both ends check that the other is the same user's.
"""

import _socket
import array
import contextlib
import os
import pickle
import socket
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .._lines import Line
from .._report.job import Paging
from .._report.model import Contents
from .._report.peak import PeakRow

# A process that is stopped must not hold the other up for long.
PATIENCE_SECONDS = 5
_CREDENTIALS = struct.Struct("iII")


class Hello(NamedTuple):
    """It comes with a descriptor of the process's gauges."""

    # For a forked child, the anonymous bytes that it began with.
    inherited_bytes: int | None


class Details(NamedTuple):
    contents: Contents
    traces: Sequence[Mapping[str, Any]]
    arrays: Sequence[PeakRow]


class Bulletin(NamedTuple):
    """All that one process knows so far. Each replaces the last."""

    name: str
    is_worker: bool
    # The line that forked it.
    started: Line | None
    tensor_peak: int
    has_leaks: bool
    has_run_out: bool
    is_final: bool
    weight_files: Sequence[str]
    paging: Paging
    # They are unpacked only for a report, so that a supervisor of many stays small.
    packed_details: bytes

    @property
    def is_lost(self) -> bool:
        """For a process that has ended. A pool ends its own workers with no last word."""
        return not self.is_final and (self.is_worker or self.name.startswith("rank "))

    @staticmethod
    def pack(details: Details) -> bytes:
        return zlib.compress(pickle.dumps(details), 1)

    def details(self) -> Details:
        details: Details = pickle.loads(zlib.decompress(self.packed_details))
        return details


def send(address: str, message: Hello | Bulletin, descriptors: Sequence[int] = ()) -> bool:
    """Says whether the supervisor is there."""
    # The program may have replaced the class in `socket`.
    try:
        with contextlib.closing(_socket.socket(socket.AF_UNIX)) as connection:
            connection.settimeout(PATIENCE_SECONDS)
            connection.connect(f"\0{address}")
            if _peer(connection) is None:
                return False
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            connection.sendmsg([b"."], rights, socket.MSG_NOSIGNAL)
            connection.sendall(pickle.dumps(message), socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


class Inbox:
    def __init__(self) -> None:
        self.address = f"torcharena-{os.urandom(16).hex()}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"\0{self.address}")
        self.listener.listen(socket.SOMAXCONN)
        self.listener.setblocking(False)

    def messages(self) -> Iterator[tuple[int, Hello | Bulletin, list[int]]]:
        """Those that are waiting, each after its sender's pid. Descriptors last until the next."""
        while True:
            try:
                connection, _ = self.listener.accept()
            except OSError:
                return
            with connection, contextlib.ExitStack() as stack:
                if (pid := _peer(connection)) is None:
                    continue
                connection.settimeout(PATIENCE_SECONDS)
                try:
                    descriptors = socket.recv_fds(connection, 1, 1)[1]
                    for descriptor in descriptors:
                        stack.callback(os.close, descriptor)
                    message = pickle.load(stack.enter_context(connection.makefile("rb")))
                except (OSError, EOFError, pickle.UnpicklingError):  # it was killed meanwhile
                    continue
                yield pid, message, descriptors


def _peer(connection: _socket.socket) -> int | None:
    """Its pid, unless it is another user's."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(raw)
    return int(pid) if user == os.geteuid() else None
