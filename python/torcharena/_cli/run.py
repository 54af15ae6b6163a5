"""`torcharena run`: watches an unmodified program."""

import argparse
import os
import sys
import threading
from types import TracebackType
from typing import TYPE_CHECKING

from .._loader import checks
from .output import Files, say
from .program import NotFound, Program
from .torch_import import after_torch_is_imported

if TYPE_CHECKING:
    from .reporter import Reporter

USAGE_EXIT_CODE = 2
LEAK_EXIT_CODE = 23

Status = int | str | None


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        """Checks all that can be checked without torch."""
        if not options.program:
            raise ValueError("name a script, or a module with -m")
        checks.check_without_torch()
        if checks.setting() == "off":
            raise ValueError("TORCHARENA=off is set, so nothing can be watched")
        script = None if options.is_module else options.program[0]
        self._files = Files(options.json, options.html, script)
        if options.every is not None and not 0 < options.every < float("inf"):
            raise ValueError(f"--every takes a number of seconds above zero, not {options.every:g}")
        if options.every and not self._files:
            raise ValueError("--every rewrites the report's files, so it needs --json or --html")
        if not all(pattern.strip() for pattern in options.suppress):
            raise ValueError("--suppress has an empty pattern, which would hide every leak")
        self._options, self._limit = options, _limit(options.limit)
        self._program = Program(options.program, options.is_module)
        self._process = os.getpid()
        self._reporter: Reporter | None = None
        self._cannot_watch = False

    def execute(self) -> Status:
        try:
            after_torch_is_imported(self._start_watching)
            status = self._run_program()
        except NotFound as error:
            say(f"torcharena: {error}")
            return USAGE_EXIT_CODE
        if os.getpid() != self._process:
            return status
        try:
            threading._shutdown()  # type: ignore[attr-defined]  # waits for threads, as exit does
        except KeyboardInterrupt:
            status = 130
        if not self._reporter and not self._cannot_watch:
            say("torcharena: the program did not import torch, so there was nothing to watch.")
            if self._files:  # whatever reads them still gets a report
                self._start_watching()
        if not self._reporter:
            return status or (USAGE_EXIT_CODE if self._cannot_watch else status)
        has_leaks = bool(self._reporter.finish().leaks)
        return status or (LEAK_EXIT_CODE if self._options.fail_on_leak and has_leaks else status)

    def _run_program(self) -> Status:
        try:
            self._program.run()
        except SystemExit as error:
            self._look()
            return error.code
        except NotFound:
            raise
        except BaseException as error:
            if self._reporter and os.getpid() == self._process:
                self._reporter.explain(error)
            frames = _without_launcher(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            self._look()
            return 130 if isinstance(error, KeyboardInterrupt) else 1
        return None

    def _look(self) -> None:
        """For while a traceback still holds the variables of `main()`."""
        if self._reporter and os.getpid() == self._process:
            self._reporter.look()

    def _start_watching(self) -> None:
        if os.getpid() != self._process or self._reporter:
            return
        self._cannot_watch = True
        try:
            checks.check()
            from .reporter import Reporter

            reporter = Reporter(self._program, self._limit, self._files, self._options)
        except (ImportError, ValueError) as error:
            say(f"torcharena: {error}")
            raise SystemExit(USAGE_EXIT_CODE) from None
        self._reporter, self._cannot_watch = reporter, False
        reporter.start()


def _limit(flags: list[str]) -> str | dict[str, str] | None:
    """What `arena` takes, from each `SIZE` or `DEVICE=SIZE`. A device's last one counts."""
    if not flags:
        return None
    pairs = (flag.split("=", 1) if "=" in flag else ("cpu", flag) for flag in flags)
    by_device = {device.strip(): size for device, size in pairs}
    limit = by_device if any("=" in flag for flag in flags) else flags[-1]
    checks.check_limit(limit)
    return limit


def _without_launcher(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames


def main(options: argparse.Namespace) -> Status:
    try:
        run = Run(options)
    except (ImportError, OSError, ValueError) as error:
        say(f"torcharena: {error}")
        return USAGE_EXIT_CODE
    except SyntaxError as error:
        sys.excepthook(SyntaxError, error.with_traceback(None), None)
        return 1
    return run.execute()
