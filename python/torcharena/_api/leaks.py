"""`leak_check()`, and the warning of the leak watch."""

import gc
from collections.abc import Iterable
from typing import Any

from .._errors import LeakError, LeakWarning
from .._lines import Line, RawLine, warn_at
from .._report.model import Group, Report, Suppressions
from .blocks import Block


class leak_check(Block):
    """An arena that raises `LeakError` if anything born in it survives.

    Kept tensors and training state may survive.

    Args:
        stacks: Records the whole call stack of each birth.
        suppress: Patterns for files or holders that may leak. `*` matches any text.
    """

    def __init__(self, *, stacks: bool = False, suppress: Iterable[str] = ()) -> None:
        if not isinstance(stacks, bool):
            raise TypeError(f"stacks must be True or False, not {type(stacks).__name__}")
        self._suppressions = Suppressions(suppress)
        super().__init__("leak_check")
        self._set_purpose("check", stacks)

    def _check(self) -> None:
        __tracebackhide__ = True  # for pytest: the report says it all
        gc.collect()
        findings, _ = self._census(None)
        groups = [Group.of(found, "state" if found["is_state"] else "leak") for found in findings]
        title = "leak_check() found survivors."
        report = Report.of(title, groups, self._suppressions, self._history())
        if report.leaks:
            raise LeakError(report)


def warn_leak(findings: list[dict[str, Any]], arena_line: RawLine, name: str | None) -> None:
    groups = [Group.of(found, "leak") for found in findings]
    arena = "the arena" if name is None else f"the arena {name!r}"
    title = f"memory grows with each pass of {arena} at {Line(*arena_line)}."
    warn_at(LeakWarning(Report.of(title, groups)), groups[0].born or arena_line)
