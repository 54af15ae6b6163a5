"""The parent of the program under `torcharena run`. It measures the job, and makes its report.

It never imports torch, so it is small, and is still there when the kernel has killed the program.
"""

import contextlib
import math
import os
import select
import time
import traceback
from collections.abc import Sequence

from ... import _native as native
from ..._report.report import Report
from ..._report.thresholds import MOST_SHARE, NEAR_THE_END
from ..link import Hello, Inbox
from ..output import Settings, say, write_files
from .history import History
from .relay import Relay, end_by_signal
from .sampler import Sampler
from .summary import Summary

LEAK_EXIT_CODE = 23
SHORTEST_PAUSE = 0.025


class Supervisor:
    def __init__(
        self, pid: int, program: Sequence[str], inbox: Inbox, settings: Settings, allowed: float
    ) -> None:
        """`allowed` is what the container or the machine would let the job grow to."""
        self._inbox, self._settings, self._relay = inbox, settings, Relay(pid, program)
        self._sampler, self._history = Sampler(pid, [os.getpid(), self._relay.witness]), History()
        self._has_members, self._allowed, self._has_warned = False, allowed, False
        self._was_exiting = False
        self._next_files = time.monotonic() + (settings["every"] or math.inf)

    def run(self) -> int:
        """Returns the exit code, unless it ends this process by the program's signal."""
        code, highest = self._watch()
        self._relay.stop()
        report = None
        try:
            self._receive()
            self._add_last_sample(highest)
            report = self._report(code)
            self._publish(report, code)
        except Exception:
            say(f"torcharena: the report failed.\n{traceback.format_exc()}")
        if code < 0:
            end_by_signal(-code)
        has_leaks = self._settings["fail_on_leak"] and report and report.leaks
        return code or (LEAK_EXIT_CODE if has_leaks else 0)

    def _watch(self) -> tuple[int, int]:
        """Returns the exit code or the negated signal, and the kernel's figure for the peak."""
        due, sources = 0.0, [self._inbox.listener.fileno(), self._relay.child_has_ended]
        while not (ending := self._reap()):
            try:
                self._receive()
                if time.monotonic() >= due:
                    due = time.monotonic() + self._take_sample()
                    self._report_if_due()
            except Exception:
                # The program would die with its supervisor.
                say(f"torcharena: the job can no longer be measured.\n{traceback.format_exc()}")
                due = math.inf
            select.select(sources, [], [], min(max(due - time.monotonic(), 0), 1))
        return ending

    def _reap(self) -> tuple[int, int] | None:
        """As a container's first process, it also gets the orphans."""
        with contextlib.suppress(BlockingIOError):
            os.read(self._relay.child_has_ended, 1024)
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            if ended[0] == self._sampler.root.pid:
                return os.waitstatus_to_exitcode(ended[1]), ended[2].ru_maxrss << 10
        return None

    def _receive(self) -> None:
        for pid, message, descriptors in self._inbox.messages():
            process, self._has_members = self._sampler.process(pid), True
            if not isinstance(message, Hello):
                process.bulletin = message
            elif descriptors:
                process.introduce(native.Gauges(f"/proc/self/fd/{descriptors[0]}"), message)

    def _take_sample(self) -> float:
        """Returns the time until the next one."""
        began = time.thread_time()
        ended = self._sampler.read()
        pause = max(SHORTEST_PAUSE, (time.thread_time() - began) / MOST_SHARE)
        if self._sampler.root in ended:
            return pause
        # Their last words were sent before they ended.
        self._receive()
        for process in ended:
            self._history.retire(self._sampler.living.pop(process.pid))
        # A spike that is seen only now may have come before the program's last words.
        self._history.add(self._sampler.sample(), self._was_exiting)
        self._was_exiting = self._sampler.root.is_exiting
        return pause

    def _add_last_sample(self, highest: int) -> None:
        """The kernel knows how far the program got after it was last read."""
        root = self._sampler.root
        # The figure is also that of the children that it has waited for.
        others = [*self._sampler.living.values(), *self._history.ended]
        if highest > root.peak_bytes >= max(process.peak_bytes for process in others):
            root.update(root.origin, root.status._replace(highest=highest))
            self._history.add(self._sampler.sample(may_survey=False), self._was_exiting)

    def _report_if_due(self) -> None:
        peak = self._history.peak
        if peak and peak.total - peak.file_bytes > NEAR_THE_END * self._allowed:
            # Kubernetes kills the whole container, and so the supervisor too.
            report = self._report()
            write_files(report, self._settings)
            if not self._has_warned:
                allowed = native.format_size(int(self._allowed))
                say(f"\ntorcharena: the job is near the {allowed} that it may have.\n{report}")
            self._has_warned, self._allowed = True, self._allowed * 1.02
        elif time.monotonic() >= self._next_files:
            write_files(self._report(), self._settings)
            self._next_files = time.monotonic() + (self._settings["every"] or math.inf)

    def _report(self, code: int = 0) -> Report:
        living = list(self._sampler.living.values())
        summary = Summary(self._history, living, code, self._settings["memory"])
        return summary.report(self._settings["file"])

    def _publish(self, report: Report, code: int) -> None:
        write_files(report, self._settings)
        if self._has_members or code < 0:
            say(f"\n{report}")
        elif report._job:
            peak = native.format_size(report._job.peak_bytes)
            say(f"torcharena: the program did not import torch, so only its peak is known: {peak}.")
