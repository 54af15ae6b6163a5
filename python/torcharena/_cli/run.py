"""`torcharena run`: watches an unmodified program."""

import argparse
import gc
import os
import sys
import threading
from pathlib import Path
from types import CodeType, ModuleType

from .._api import arena
from .._callbacks.leaks import census_listeners
from .._loader import checks
from .._loader.extension import native
from .._report.model import Group, Suppressions
from .._report.report import Report
from . import program

LEAK_EXIT_CODE = 23
# A group kept growing if it gained members this many times, over this share of all births.
FEWEST_BIRTH_TIMES = 8
SHARE_IF_ALIVE = 0.1
# One step's activations also pile up and then go, so what is gone at the end must have taken long.
SHARE_IF_GONE = 0.4


class Watch:
    """Takes censuses as memory grows, since what `main()` leaks is gone once it returns."""

    def __init__(self, options: argparse.Namespace, code: CodeType, main: ModuleType) -> None:
        self._namespace = vars(main)
        self._suppressions = Suppressions(options.suppress)
        self._earlier: dict[object, native.Finding] = {}
        self._arena = arena()
        self._arena._copy_options(arena("program", limit=options.limit, release="none"), code)
        self._arena._set_purpose(native.Purpose.WHOLE_PROGRAM, options.stacks)

    def start(self) -> None:
        census_listeners.append(self._take_census)
        self._arena.__enter__()

    def _take_census(self) -> None:
        for found in self._arena._census(self._namespace):
            known = self._earlier.get(found.born)
            # Without a holder it may be garbage that the collector has yet to find.
            if found.holder and (not known or found.span > known.span):
                self._earlier[found.born] = found

    def finish(self) -> Report:
        census_listeners.remove(self._take_census)
        gc.collect()
        births, findings = native.birth_count(), self._arena._census(self._namespace)
        groups = []
        for found in findings:
            if _kept_growing(found, births * SHARE_IF_ALIVE):
                self._earlier.pop(found.born, None)
                groups.append(Group.of(found, "leak"))
            else:
                groups.append(Group.of(found, "state" if found.is_state else "live"))
        for found in self._earlier.values():
            if _kept_growing(found, births * SHARE_IF_GONE):
                groups.append(Group.of(found, "leak"))
        title = f"torcharena: what kept growing in {os.path.basename(self._namespace['__file__'])}"
        report = Report.of(title, groups, self._suppressions, self._arena._history())
        self._arena.__exit__(None, None, None)
        return report


def _kept_growing(found: native.Finding, least_span: float) -> bool:
    is_expected = found.is_state or found.is_bounded
    return not is_expected and found.birth_times >= FEWEST_BIRTH_TIMES and found.span >= least_span


def _output_path(name: str | None) -> Path | None:
    """Resolved and checked now: the program may change folder, and may run for days."""
    path = None if name is None else Path(name).absolute()
    if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ValueError(f"cannot write a report to {name}")
    return path


def _publish(report: Report, json_path: Path | None, html_path: Path | None) -> None:
    print(f"\n{report}", file=sys.__stderr__, flush=True)
    for path, render in ((json_path, report.to_json), (html_path, report.to_html)):
        if path is None:
            continue
        if report.rank is not None:
            path = path.with_stem(f"{path.stem}.rank{report.rank}")
        try:
            path.write_text(render(), encoding="utf-8")
        except OSError as error:
            print(f"torcharena: cannot write {path}: {error.strerror}", file=sys.__stderr__)


def main(options: argparse.Namespace) -> int | str | None:
    arguments = (options.module or []) + options.script
    if options.module is None and arguments[:1] == ["--"]:
        del arguments[0]
    try:
        if not arguments:
            raise ValueError("name a script, or a module with -m")
        if checks.setting() == "off":
            raise ValueError("TORCHARENA=off is set, so nothing can be watched")
        paths = _output_path(options.json), _output_path(options.html)
        code, module = program.load(arguments, options.module is not None)
        watch = Watch(options, code, module)
    except (ImportError, OSError, ValueError) as error:
        print(f"torcharena: {error}", file=sys.stderr)
        return 2
    except SyntaxError as error:
        sys.excepthook(SyntaxError, error.with_traceback(None), None)
        return 1

    # The old `__main__` may be running this function, so it must not be freed.
    launcher, sys.modules["__main__"] = sys.modules["__main__"], module
    process, status = os.getpid(), None
    watch.start()
    try:
        exec(code, vars(module))
    except SystemExit as error:
        status = error.code
    except BaseException as error:
        own_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(own_frames), own_frames)
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
    if os.getpid() != process:
        return status
    try:
        threading._shutdown()  # type: ignore[attr-defined]  # waits for threads, as exit does
    except KeyboardInterrupt:
        status = 130
    report = watch.finish()
    _publish(report, *paths)
    del launcher
    return status or (LEAK_EXIT_CODE if options.fail_on_leak and report.leaks else status)
