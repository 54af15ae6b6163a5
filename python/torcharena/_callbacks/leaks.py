"""Turns what a census found into the error of `leak_check()`, and tells `run` when one is due."""

import gc
from collections.abc import Callable
from typing import Any

from .._errors import LeakError
from .._loader.extension import native
from .._report.model import Group, Kind
from .._report.report import Report

# `torcharena run` adds itself while it watches.
census_listeners: list[Callable[[], None]] = []


def census_is_due() -> None:
    for listener in census_listeners:
        listener()


def survivors(found: native.Finding) -> Group:
    holder = found.holder or ""
    # Tracing leaves fake tensors in torch's caches. They have no memory, but may know their value.
    is_known_value = holder.startswith("torch._") and holder.endswith(".constant")
    is_traced = is_known_value or (found.is_fake and not found.charged_bytes)
    # `gc.collect()` does nothing while another thread collects.
    is_garbage = holder.startswith("<garbage cycle>")
    kind: Kind = "state" if found.is_state else "live" if is_traced or is_garbage else "leak"
    return Group.of(found, kind)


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
