"""A report, with its three forms: text, a page and JSON."""

import html
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Self

from .. import _native as native
from .._lines import Line, rank
from . import page, text
from .model import ArenaRow, Contents, Group, by_device
from .peak import Profile
from .suppressions import Suppressions

JSON_VERSION = 1


class Report(Contents):
    """A profile, a leak report or a snapshot. `str()` gives its text; a notebook shows a page.

    Attributes:
        groups: Groups of live tensors, largest first.
        leaks: The groups that are leaks.
        peak: What was alive at each device's peak, largest first. Empty without a profile.
        advice: What would lower that peak, each with `text`, `line` and `saves_bytes`.
    """

    __module__ = "torcharena"

    @classmethod
    def of(
        cls,
        title: str,
        groups: Iterable[Group],
        suppressions: Suppressions | None = None,
        history: native.History | None = None,
        profile: Profile | None = None,
        *,
        unseen: Mapping[str, int] | None = None,
    ) -> Self:
        shown: list[Group] = []
        hidden: list[Group] = []
        for group in sorted(groups, key=lambda group: (-group.total_bytes, -group.graph_nodes)):
            is_hidden = suppressions and group.kind == "leak" and suppressions.hide(group)
            (hidden if is_hidden else shown).append(group)
        timeline = tuple(history.timeline) if history else ()
        arenas = tuple(
            ArenaRow(**{field.name: getattr(totals, field.name) for field in fields(ArenaRow)})
            for totals in (history.arenas if history else ())
        )
        return cls(
            title,
            tuple(shown),
            len(hidden),
            timeline,
            arenas,
            rank(),
            _profiles=(profile,) if profile else (),
            _hidden=tuple(hidden),
            _unseen=tuple(sorted((unseen or {}).items())),
        )

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report: {text.summary(self)}>"

    def __sub__(self, earlier: "Report") -> "Report":
        """For two snapshots, a report of what was added between them."""
        return NotImplemented

    def _repr_html_(self) -> str:
        """For notebooks. A frame of its own keeps the page's styles from the notebook's."""
        style = "width: 100%; height: 36em; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'

    def to_html(self) -> str:
        """Returns the report as one HTML page, which needs no other file."""
        return page.render(self)

    def to_json(self) -> str:
        """Returns JSON text. Later releases may add fields; other changes increase `version`."""
        leaks, hidden, unseen = by_device(self.leaks), by_device(self._hidden), dict(self._unseen)
        summary = {
            **_totals(self.leaks, self._hidden),
            "resident_growth_bytes": self._resident_growth,
            "devices": {
                device: _totals(leaks.get(device, ()), hidden.get(device, ()))
                | {"unseen_bytes": unseen.get(device, 0)}
                for device in sorted({*by_device(self.groups), *hidden, *unseen})
            },
        }
        document = {
            "version": JSON_VERSION,
            "title": self.title,
            "rank": self.rank,
            "summary": summary,
            **({"job": _plain(self._job.json_fields())} if self._job else {}),
            "advice": _plain(self.advice),
            "groups": _plain(self.groups),
            "arenas": _plain(self.arenas),
            "timeline": [{"seconds": time, "bytes": size} for time, size in self.timeline],
            "peak": _plain(self.peak),
        }
        if self._profiles or self._job:
            spilled = sum((Counter(it.spilled) for it in self._profiles), Counter[str]())
            before = [row for profile in self._profiles for row in profile.before]
            document |= {"before": _plain(before), "spilled_bytes": spilled}
            document["gpus"] = [
                {"process": profile.process, "peak_bytes": gpu.peak_bytes, **_plain(gpu)}
                for profile in self._profiles
                for gpu in profile.gpus
            ]
        if self._job:
            document["arrays"] = _plain(self._arrays)
        return json.dumps(document, indent=2)


def _totals(leaks: Sequence[Group], hidden: Sequence[Group]) -> dict[str, int]:
    return {
        "count": sum(group.count for group in leaks),
        "direct_bytes": sum(group.direct_bytes for group in leaks),
        "pinned_bytes": sum(group.pinned_bytes for group in leaks),
        "suppressed_groups": len(hidden),
        "suppressed_bytes": sum(group.total_bytes for group in hidden),
    }


def _plain(value: Any) -> Any:
    if isinstance(value, Line):
        place = {"file": value.file, "line": value.number}
        return {**place, "function": value.function, "source": value.source}
    if is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
