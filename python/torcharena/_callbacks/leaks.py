"""Turns what a census found into the error of `leak_check()` or the warning of the leak watch."""

import gc
from collections.abc import Callable
from typing import Any

from .._errors import LeakError, LeakWarning
from .._lines import Line
from .._loader.extension import native
from .._report.model import Group
from .._report.report import Report
from .warn import warn_at

# `torcharena run` adds itself while it watches.
census_listeners: list[Callable[[], None]] = []


def census_is_due() -> None:
    for listener in census_listeners:
        listener()


def check_for_leaks(block: Any) -> None:
    """`block` is a `leak_check` that is ending."""
    __tracebackhide__ = True  # for pytest: the report says it all
    gc.collect()
    groups = [Group.of(it, "state" if it.is_state else "leak") for it in block._census(None)]
    report = Report.of(
        "leak_check() found survivors.", groups, block._suppressions, block._history()
    )
    if report.leaks:
        raise LeakError(report)


def warn_leak(findings: list[native.Finding], arena_line: Line, name: str | None) -> None:
    groups = [Group.of(found, "leak") for found in findings]
    arena = "the arena" if name is None else f"the arena {name!r}"
    title = f"memory grows with each pass of {arena} at {arena_line}."
    warn_at(LeakWarning(Report.of(title, groups)), groups[0].born or arena_line)
