"""Measures the job's processes from `/proc`, and counts the pages that they share once.

Sizes are read often. Who shares what takes the kernel a walk over every page, so that is read as
often as can be afforded, and taken to stay so meanwhile.
"""

import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ... import _native as native
from ..._report.thresholds import FREE_SECONDS, MIB
from ..allowance import Allowance
from . import proc
from .process import FILE_STEP_BYTES, Process

SHORTEST_SURVEY_PAUSE = 0.1


class Sample(NamedTuple):
    seconds: float
    # All pages of files are under `libraries`, since which are weights may be known only later.
    parts: Mapping[str, int]
    file_bytes: int
    data_files: Mapping[str, int]
    paged: int
    # By pid: its own bytes, and the part of them that it has copied.
    processes: Mapping[int, tuple[int, int]]
    # By pid, the `other` bytes of a process that may yet turn out to be importing torch.
    unclaimed: Mapping[int, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class Sampler:
    def __init__(self, root: int, overseers: list[int]) -> None:
        self.root = Process(root)
        self.living = {root: self.root}
        self._overseers, self._started = overseers, time.monotonic()
        self._allowance, self._next_survey = Allowance(), 0.0
        self._surveyed: tuple[set[int], int] = set(), 0
        self._data_files: dict[str, int] = {}
        # What other processes have of files, beyond the one that has the most.
        self._more_file_bytes = 0

    def process(self, pid: int) -> Process:
        return self.living.setdefault(pid, Process(pid))

    def read(self) -> list[Process]:
        """Returns those that have ended, which stay in `living` until they are taken out."""
        ended = []
        for process in map(self.process, {*native.family(self.root.pid), *self.living}):
            origin, status = proc.origin(process.pid), proc.status(process.pid)
            # Until its `exec`, the program is a copy of the supervisor.
            if origin and status and not (process is self.root and origin.is_forked):
                process.update(origin, status, bool(self._data_files))
            elif not status:
                ended.append(process)
        return ended

    def sample(self, may_survey: bool = True) -> Sample:
        # Between `vfork` and `exec`, a child shows all of its parent's memory as its own.
        counted = [it for it in self.living.values() if it.readings > (it is not self.root)]
        most_files = max((it.status.in_files + it.file_spike for it in counted), default=0)
        may_survey &= not any(process.file_spike for process in counted)
        if may_survey and self._is_time_to_survey({it.pid for it in counted}, most_files):
            with self._allowance.spending():
                self._survey(counted, most_files)
        spikiest = max(counted, key=lambda process: process.spike, default=None)
        own = {process.pid: process.parts(process is spikiest) for process in counted}
        parts, file_bytes = sum(own.values(), Counter[str]()), most_files + self._more_file_bytes
        overseers = filter(None, map(proc.status, self._overseers))
        parts["libraries"] += file_bytes + sum(status.anonymous for status in overseers)
        return Sample(
            seconds=time.monotonic() - self._started,
            parts=parts,
            file_bytes=file_bytes,
            data_files=self._data_files_at(most_files),
            paged=sum(max(process.paged - process.written, 0) for process in counted),
            processes={pid: (it.total(), it["copied"]) for pid, it in own.items()},
            unclaimed={it.pid: own[it.pid]["other"] for it in counted if not it.gauges},
        )

    def _data_files_at(self, most_files: int) -> dict[str, int]:
        """Much growth since the last survey is put down to the largest of them."""
        growth, files = most_files - self._surveyed[1], self._data_files
        largest = max(files, key=files.__getitem__, default=None)
        if largest is None or growth <= FILE_STEP_BYTES or files[largest] < MIB:
            return files
        return files | {largest: files[largest] + growth}

    def _is_time_to_survey(self, pids: set[int], most_files: int) -> bool:
        surveyed_pids, surveyed_files = self._surveyed
        if pids != surveyed_pids or abs(most_files - surveyed_files) > FILE_STEP_BYTES:
            return not self._allowance.is_spent
        # Half of the allowance is kept for such changes.
        is_affordable = self._allowance.seconds > FREE_SECONDS / 2
        may_be_stale = len(pids) > 1 or bool(self._data_files)
        return is_affordable and may_be_stale and time.monotonic() >= self._next_survey

    def _survey(self, counted: list[Process], most_files: int) -> None:
        began, earlier = time.monotonic(), self._data_files
        self._survey_files(counted)
        now_in_files = (it.in_files for it in map(proc.status, self.living) if it)
        # A file that was unmapped meanwhile is still in this sample.
        if most_files - max(now_in_files, default=0) > FILE_STEP_BYTES:
            self._data_files = earlier
            return
        self._more_file_bytes = 0
        if len(counted) > 1:
            self._survey_sharing(counted, most_files)
        elif counted and counted[0].inherited is None:
            counted[0].anonymous_discount = counted[0].shared_discount = 0
        self._surveyed, now = ({it.pid for it in counted}, most_files), time.monotonic()
        self._next_survey = now + max(SHORTEST_SURVEY_PAUSE, 4 * (now - began))

    def _survey_files(self, counted: list[Process]) -> None:
        whole, divided = Counter[str](), Counter[str]()
        for process in counted:
            own, process.written = Counter[str](), 0
            for path, resident, proportional, written in native.data_files(process.pid):
                own[path] += resident - written
                divided[path] += max(proportional - written, 0)
                process.written += written
            whole |= own
        self._data_files = dict(whole | divided)

    def _survey_sharing(self, counted: list[Process], most_files: int) -> None:
        found = []
        for process in counted:
            before, shares = proc.status(process.pid), proc.shares(process.pid)
            if before and shares and (after := proc.status(process.pid)):
                # Of one that is growing, too little is better than a page counted twice.
                found.append((process, shares, proc.Status._make(map(max, before, after))))
        # One that came or went meanwhile has changed the others' shares.
        is_steady = len(found) == len(self.living) and all(proc.status(it.pid) for it in counted)
        for process, shares, status in found:
            process.shared_discount = max(status.shared - shares.shared, 0)
            unforked = shares.anonymous if is_steady else status.anonymous
            own = unforked if process.inherited is None else shares.private
            process.anonymous_discount = status.anonymous - own
        # What a forked child shares counts for the process that it came from.
        for process, shares, _ in found if is_steady else ():
            source = process
            while source.inherited is not None and source.origin.parent in self.living:
                source = self.living[source.origin.parent]
            if process.inherited is not None:
                source.anonymous_discount -= shares.anonymous - shares.private
        self._more_file_bytes = max(sum(it[1].in_files for it in found) - most_files, 0)
