"""Turns what a census found into the error of `leak_check()`, and tells `run` when one is due."""

import gc
from collections.abc import Callable
from typing import Any

from .._errors import LeakError
from .._report.model import Group
from .._report.report import Report

# `torcharena run` adds itself while it watches.
census_listeners: list[Callable[[], None]] = []


def census_is_due() -> None:
    for listener in census_listeners:
        listener()


def check_for_leaks(block: Any) -> None:
    """`block` is a `leak_check` that is ending."""
    __tracebackhide__ = True  # for pytest: the report says it all
    gc.collect()
    findings = block._census(None, True)
    groups = [Group.of(it, "state" if it.is_state else "leak") for it in findings]
    report = Report.of(
        "leak_check() found survivors.", groups, block._suppressions, block._history()
    )
    if report.leaks:
        raise LeakError(report)
