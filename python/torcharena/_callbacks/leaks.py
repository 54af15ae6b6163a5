"""Turns what a census found into the error of `leak_check()`, and tells `run` when to look."""

import gc
from collections.abc import Callable
from typing import Any

from .._errors import LeakError
from .._loader.extension import native
from .._report.judge import is_leak_at_the_end
from .._report.model import Group
from .._report.remedies import remedy
from .._report.report import Report

# `torcharena run` adds itself while it watches.
census_listeners: list[Callable[[], None]] = []
sigterm_listeners: list[Callable[[], None]] = []


def census_is_due() -> None:
    for listener in census_listeners:
        listener()


def sigterm_has_arrived() -> None:
    for listener in sigterm_listeners:
        listener()


def survivors(found: native.Finding) -> Group:
    return Group.of(found, "leak", remedy(found)) if is_leak_at_the_end(found) else Group.of(found)


def check_for_leaks(block: Any) -> None:
    """`block` is a `leak_check` that is ending."""
    __tracebackhide__ = True  # for pytest: the report says it all
    gc.collect()
    groups = [survivors(it) for it in block._census(None, True)]
    report = Report.of(
        "leak_check() found survivors.", groups, block._suppressions, block._history()
    )
    if report.leaks:
        raise LeakError(report)
