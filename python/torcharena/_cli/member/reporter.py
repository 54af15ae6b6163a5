"""Tells the supervisor what this process holds: as it grows, on SIGTERM, and at its end.

It runs inside the program, and holds none of its objects: they must be finalized as usual.
"""

import _thread
import atexit
import contextlib
import inspect
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..._api import arena
from ..._callbacks.leaks import census_listeners, sigterm_listeners
from ..._lines import Line
from ..._loader.extension import native
from ..._report.job import Paging
from ..._report.model import Contents
from ..._report.peak import PeakRow, rows_of, total
from .. import link
from ..allowance import Allowance
from ..output import Settings, say
from .looks import Looks
from .names import Name, is_from_multiprocessing

# How often to see whether the program has given SIGTERM back to the default action.
LONGEST_WAIT = 1.0

_current: "Reporter | None" = None


def start(settings: Settings, is_main: bool) -> None:
    """For a process that has just imported torch. Its forked children are watched too."""
    if _begin(settings, is_main, is_forked=False):
        os.register_at_fork(
            before=native.list_modules,
            after_in_child=lambda: _begin(settings, False, is_forked=True),
        )
        # The last exit function to be registered runs first: once the program's threads have ended,
        # and before its own exit functions let go of anything.
        atexit.register(_finish)
        with contextlib.suppress(RuntimeError):  # Python is already waiting for those threads
            threading._register_atexit(_end_of_main_thread)  # type: ignore[attr-defined]


def _begin(settings: Settings, is_main: bool, is_forked: bool) -> bool:
    global _current
    _current = None
    census_listeners.clear()
    inherited = native.anonymous_bytes() if is_forked else None
    try:
        gauges = native.start_gauges(is_forked)
    except OSError:  # it has no descriptor to spare
        return False
    try:
        is_supervised = link.send(settings["supervisor"], link.Hello(inherited), [gauges])
    finally:
        os.close(gauges)
    if is_supervised or is_main:
        _current = Reporter(settings, is_main, is_forked)
    return _current is not None


def _end_of_main_thread() -> None:
    # Such a process goes on to `os._exit`.
    if is_from_multiprocessing():
        _finish()
    else:
        atexit.register(_finish)


def _finish() -> None:
    if _current:
        _current.finish()


def _variables() -> dict[str, Any]:
    """The program's globals, and the locals of the calls that its last exception has ended."""
    variables: dict[str, Any] = {}
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = {**frame.f_locals, **variables}
    namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
    return {**namespace, **variables} if variables else namespace


def _follow_arrays(trusted_file: str) -> None:
    for name in "numpy._core._multiarray_umath", "numpy.core._multiarray_umath":
        # Torch has imported NumPy, if there is one. Handlers came with this function.
        if hasattr(module := sys.modules.get(name), "get_handler_name"):
            # If this NumPy cannot be followed, its arrays count as `other`. `doctor` says so.
            with contextlib.suppress(ValueError):
                native.follow_arrays(vars(module)["_ARRAY_API"], trusted_file)
            return


@contextlib.contextmanager
def _harmless() -> Iterator[None]:
    try:
        yield
    except Exception:
        say(f"torcharena: a report failed.\n{traceback.format_exc()}")


class Reporter:
    def __init__(self, settings: Settings, is_main: bool, is_forked: bool) -> None:
        self._settings, self._is_main, self._process = settings, is_main, os.getpid()
        self._name = Name(is_main, is_forked)
        self._started: Line | None = native.user_line() if is_forked else None
        self._turn, self._serving = _thread.allocate_lock(), _thread.allocate_lock()
        self._allowance = Allowance()
        self._is_finishing = self._is_stale = self._has_thread = self._has_run_out = False
        # The mapped weights, from the moment at which they and the live tensors were the most.
        self._mapped: tuple[int, tuple[PeakRow, ...]] = 0, ()
        self._weight_files: set[str] = set()

        self._arena = arena()
        options = arena("program", limit=settings["limit"] if is_main else None, release="none")
        self._arena._copy_options(options, compile("", settings["file"], "exec"))
        self._arena._set_purpose(native.Purpose.WHOLE_PROGRAM, settings["stacks"])
        self._arena.__enter__()
        _follow_arrays(settings["file"])
        self._looks = Looks(self._arena, settings["suppress"], is_forked, self._after_a_look)
        census_listeners.append(self._on_census)
        if is_main:
            sigterm_listeners.append(self._terminate)
            native.catch_sigterm()
        # A child that is about to `exec` makes no tensor, and so gets no thread.
        if not is_forked:
            self._start_thread()

    def finish(self) -> None:
        if self._is_finishing or os.getpid() != self._process:
            return
        self._is_finishing = True
        with self._turn:
            try:
                with _harmless():
                    self._explain(getattr(sys, "last_value", None))
                    self._send(self._looks.last_report(_variables()), is_final=True)
            finally:
                native.release_sigterm()
        self._serving.acquire(timeout=2 * LONGEST_WAIT)

    def _start_thread(self) -> None:
        """The main thread may sit in `join` or in native code for good. `threading` does not list
        this one, so a program that joins every thread does not wait for it."""
        self._has_thread = self._serving.acquire()
        # It inherits the mask. A signal that the program blocks must not be delivered to it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV})
        try:
            inspect.unwrap(_thread.start_new_thread)(self._serve, ())
        except RuntimeError:  # the process is ending, or may have no more threads
            self._serving.release()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _explain(self, error: BaseException | None) -> None:
        """Gives the largest live lines for an out-of-memory error that has none."""
        if error is None:
            return
        shown = len(getattr(error, "__notes__", ()))
        self._has_run_out = self._arena._explain(error)
        for note in getattr(error, "__notes__", ())[shown:]:
            say(note)

    def _terminate(self) -> None:
        """Whichever of the main thread and ours comes second waits here for the process to end."""
        if self._is_finishing:
            return
        with self._turn:
            try:
                with _harmless():
                    self._send(self._looks.fresh_report(_variables()), is_final=True)
            finally:
                native.release_sigterm()

    def _on_census(self) -> None:
        if self._is_finishing:
            return
        if not self._has_thread:
            self._start_thread()
        with _harmless():
            self._name.refresh()
            self._looks.look_if_affordable()

    def _after_a_look(self) -> None:
        """The program waits for this, so that it cannot be killed much larger than it has said."""
        self._is_stale |= native.has_grown()
        if self._turn.acquire(blocking=False):
            try:
                self._send_if_stale()
            finally:
                self._turn.release()

    def _serve(self) -> None:
        every = self._settings["every"] or math.inf
        due = time.monotonic() + every
        while not self._is_finishing:
            pause = min(max(due - time.monotonic(), 0), LONGEST_WAIT)
            wants_census, has_grown = native.wait_for_work(pause)
            self._is_stale |= has_grown
            with self._turn, _harmless():
                if self._is_finishing:
                    break
                is_terminated = self._is_main and native.catch_sigterm()
                is_due = time.monotonic() >= due
                if not is_terminated:
                    self._work(wants_census, has_grown, is_due)
            if is_terminated:
                self._terminate()
            # Counted from the end, so that slow reports leave the program time to run.
            if is_due:
                due = time.monotonic() + every
        self._serving.release()

    def _work(self, wants_census: bool, has_grown: bool, is_due: bool) -> None:
        if wants_census:
            self._looks.look_if_affordable()
        elif has_grown:
            self._looks.look_if_grown()
        if is_due:
            self._send(self._looks.fresh_report(_variables()), is_final=False)
        else:
            self._send_if_stale()

    def _send_if_stale(self) -> None:
        if self._is_stale and not self._allowance.is_spent and not self._is_finishing:
            with self._allowance.spending():
                self._send(self._looks.report_so_far(), is_final=False)

    def _send(self, report: Contents, is_final: bool) -> None:
        self._name.refresh()
        self._is_stale, name = False, str(self._name)
        self._note_mapped_weights()
        profiles = tuple(it.of_process(name, self._mapped[1]) for it in report._profiles)
        groups = tuple(replace(group, process=name) for group in report.groups)
        contents = Contents(**{**vars(report), "groups": groups, "_profiles": profiles})
        arrays = [replace(row, process=name) for row in rows_of(native.array_rows())]
        details = link.Details(contents, self._arena._traces(self._has_run_out), arrays)
        bulletin = link.Bulletin(
            name=name,
            is_worker=self._name.worker is not None,
            started=self._started,
            tensor_peak=total(contents.peak),
            has_leaks=bool(contents.leaks),
            has_run_out=self._has_run_out,
            is_final=is_final,
            weight_files=sorted(self._weight_files),
            paging=Paging(**native.paging()),
            packed_details=link.Bulletin.pack(details),
        )
        link.send(self._settings["supervisor"], bulletin)

    def _note_mapped_weights(self) -> None:
        # A forked child's are its parent's.
        if self._started is None:
            found, files = native.mapped_weights()
            rows = tuple(replace(row, is_mapped=True) for row in rows_of(found))
            size = total(rows) + self._arena.stats.live_bytes
            self._weight_files.update(files)
            if size >= self._mapped[0]:
                self._mapped = size, rows
