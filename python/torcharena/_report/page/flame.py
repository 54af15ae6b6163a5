"""The peak as a flame graph: by role, then by module, then by line."""

from collections.abc import Iterator, Sequence

from ..._lines import Line
from ..peak import PeakRow, by, total
from ..text import counted
from .markup import brief, share, size, text

# Frames under this share of the whole are merged, which bounds the page's size.
LEAST_SHARE = 1 / 1000
MOST_MODULE_LEVELS = 8


def render(rows: Sequence[PeakRow], name: str) -> str:
    whole = total(rows)
    roles = "".join(
        _frame(role, role, part, whole, f"role {role}", _inside(part, 0, whole))
        for role, part in by(lambda row: row.role, rows).items()
    )
    return f"<div class=flame>{_frame(name, name, rows, whole, 'root', roles)}</div>"


def _path(row: PeakRow) -> list[str]:
    return row.module.split(".", MOST_MODULE_LEVELS - 1) if row.module else []


def _step(row: PeakRow, depth: int) -> str | Line | None:
    """The next part of a row's module name or, where that has ended, its line."""
    path = _path(row)
    return path[depth] if depth < len(path) else row.born


def _inside(rows: Sequence[PeakRow], depth: int, whole: int) -> str:
    parts = by(lambda row: _step(row, depth), rows)
    small = [key for key, part in parts.items() if total(part) < whole * LEAST_SHARE]
    rest = [row for key in small for row in parts.pop(key)] if len(small) > 1 else []
    frames = list(_frames(parts, depth, whole))
    if rest:
        name = f"{len(small):,} more"
        frames.append(_frame(name, name, rest, whole, "line", ""))
    return "".join(frames)


def _frames(parts: dict[str | Line | None, list[PeakRow]], depth: int, whole: int) -> Iterator[str]:
    for key, rows in parts.items():
        if isinstance(key, str):
            # A chain of modules that does not branch is one frame.
            path, end = _path(rows[0]), depth + 1
            while end < len(path) and all(_step(row, end) == path[end] for row in rows):
                end += 1
            # An index alone says little, and would read as a part of the size beside it.
            start = depth - 1 if depth and key.isdigit() else depth
            name, full_name = ".".join(path[start:end]), ".".join(path[:end])
            yield _frame(name, full_name, rows, whole, "module", _inside(rows, end, whole))
        elif key:
            yield _frame(brief(key), f"{key}  {key.source}", rows, whole, "line", "")
        elif len(parts) > 1:
            yield _frame("no known line", "no known line", rows, whole, "line", "")


def _frame(
    name: str, full_name: str, rows: Sequence[PeakRow], whole: int, style: str, inside: str
) -> str:
    own, storages = total(rows), counted(sum(row.count for row in rows), "storage")
    figures = f"{size(own)} in {storages}, {share(own, whole)}"
    # The style sheet zooms in on the frame that has the focus.
    return (
        f"<div class='{style}' style='flex-grow:{own}'>"
        f"<p tabindex=-1 title='{text(full_name)}&#10;{text(figures)}'>"
        f"<span>{text(name)} <em>{size(own)}</em></span></p><div>{inside}</div></div>"
    )
