"""Makes the reports of `torcharena run`: along the way, on SIGTERM, and at the end.

Importing this imports torch.
"""

import _thread
import argparse
import math
import os
import time
import traceback
from typing import Any

from .._api import arena
from .._callbacks.leaks import census_is_due
from .._loader.extension import native
from .._report.peak import Profile
from .._report.report import Report
from .output import Files, say
from .program import Program
from .verdict import Verdict

# How often to see whether the program has given SIGTERM back to the default action.
LONGEST_WAIT = 1.0


class Reporter:
    def __init__(
        self, program: Program, limit: Any, files: Files, options: argparse.Namespace
    ) -> None:
        self._files, self._every = files, options.every or math.inf
        self._namespace = vars(program.main)
        self._title = f"torcharena: the memory of {os.path.basename(program.file)}"
        self._arena = arena()
        first_line = compile("", program.file, "exec")
        self._arena._copy_options(arena("program", limit=limit, release="none"), first_line)
        self._arena._set_purpose(native.Purpose.WHOLE_PROGRAM, options.stacks)
        self._verdict = Verdict(self._arena, options.suppress)
        self._turn = _thread.allocate_lock()
        self._has_finished = False

    def start(self) -> None:
        self._arena.__enter__()
        self._verdict.start()
        native.catch_sigterm()
        # The main thread may sit in `join` or in native code for good. `threading` does not
        # list this one, so a program that joins every thread does not wait for it.
        _thread.start_new_thread(self._serve, ())

    def look(self) -> None:
        self._verdict.look(self._namespace)

    def explain(self, error: BaseException) -> None:
        """Adds the largest live lines to an out-of-memory error that has none."""
        self._arena._explain(error)

    def finish(self) -> Report:
        with self._turn:
            self._has_finished = True
            self._verdict.stop()
            try:
                report = self._report(is_final=True)
                self._arena.__exit__(None, None, None)
                self._publish(report)
            finally:
                native.release_sigterm()
        return report

    def _serve(self) -> None:
        due = time.monotonic() + self._every
        while True:
            wants_census = native.wait_for_work(min(max(due - time.monotonic(), 0), LONGEST_WAIT))
            with self._turn:
                if self._has_finished:
                    return
                is_terminated = native.catch_sigterm()
                try:
                    if is_terminated:
                        self._publish(self._report(is_final=False))
                    elif wants_census:
                        census_is_due()
                    if time.monotonic() >= due and not is_terminated:
                        due = math.inf
                        self._files.write(self._report(is_final=False))
                except Exception:
                    say(f"torcharena: a report failed.\n{traceback.format_exc()}")
                if is_terminated:
                    native.release_sigterm()
                # Counted from the end, so that slow reports leave the program time to run.
                if due == math.inf:
                    due = time.monotonic() + self._every

    def _report(self, is_final: bool) -> Report:
        history = self._arena._history()
        profile = Profile.of(self._arena)
        return self._verdict.report(
            self._title, self._namespace, history, profile, is_final=is_final
        )

    def _publish(self, report: Report) -> None:
        self._files.write(report)
        say(f"\n{report}")
