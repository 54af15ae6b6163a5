"""A report, with its three forms: text, a page and JSON."""

import json
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any, Self

from .._lines import Line, rank
from .._loader.extension import native
from . import page, text
from .model import ArenaRow, Contents, Group, Profile, Suppressions

JSON_VERSION = 1


class Report(Contents):
    """Groups of live tensors, largest first. `str()` gives it as text."""

    @classmethod
    def of(
        cls,
        title: str,
        groups: Iterable[Group],
        suppressions: Suppressions | None = None,
        history: native.History | None = None,
        profile: Profile | None = None,
    ) -> Self:
        ordered = sorted(groups, key=lambda group: -group.total_bytes)
        hidden = suppressions.hide if suppressions else lambda group: False
        shown = tuple(group for group in ordered if group.kind != "leak" or not hidden(group))
        timeline = tuple(history.timeline) if history else ()
        arenas = tuple(
            ArenaRow(**{field.name: getattr(totals, field.name) for field in fields(ArenaRow)})
            for totals in (history.arenas if history else ())
        )
        return cls(title, shown, len(ordered) - len(shown), timeline, arenas, rank(), profile)

    def __str__(self) -> str:
        return text.render(self)

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.render(self)

    def to_json(self) -> str:
        """Later releases may add fields. Any other change raises `version`."""
        summary = {
            "count": sum(group.count for group in self.leaks),
            "direct_bytes": sum(group.direct_bytes for group in self.leaks),
            "pinned_bytes": sum(group.pinned_bytes for group in self.leaks),
            "suppressed_groups": self.suppressed,
        }
        document = {
            "version": JSON_VERSION,
            "title": self.title,
            "rank": self.rank,
            "summary": summary,
            "groups": [_plain({**vars(group), "remedy": group.remedy}) for group in self.groups],
            "arenas": [_plain(vars(row)) for row in self.arenas],
            "timeline": [{"seconds": time, "bytes": size} for time, size in self.timeline],
            "peak": [],
            **(_plain(self._profile.json_fields()) if self._profile else {}),
        }
        return json.dumps(document, indent=2)


def _plain(value: Any) -> Any:
    if isinstance(value, Line):
        place = {"file": value.file, "line": value.number}
        return {**place, "function": value.function, "source": value.source}
    if is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
