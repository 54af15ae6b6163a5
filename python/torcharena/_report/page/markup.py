"""The small parts of the page. Whatever a user wrote reaches it only through `text`."""

import html
from collections.abc import Iterable, Sequence

from ... import _native as native
from ..._lines import Line
from ..text import printable

size = native.format_size


def text(value: object) -> str:
    """Safe between tags, and in a quoted attribute."""
    return html.escape(printable(str(value)))


def share(part: int, whole: int) -> str:
    return "<1%" if 0 < part * 100 < whole else f"{part / (whole or 1):.0%}"


def brief(line: Line) -> str:
    """Without its folder. It is not markup."""
    return str(line).rpartition("/")[2]


def place(line: Line | None) -> str:
    if line is None:
        return "<span class=quiet>no known line</span>"
    return f"<b title='{text(line)}'>{text(brief(line))}</b> <code>{text(line.source)}</code>"


def table(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The headings of the text columns, those of the number columns, and each row's markup."""
    kinds = [""] * len(texts) + [" class=number"] * len(numbers)

    def row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in pairs) + "</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f"<div class=wide><table>{row('th', [*texts, *numbers])}\n{body}</table></div>"


def section(heading: str, hint: str, body: str) -> str:
    return f"<section><header><h2>{heading}</h2><p>{hint}</p></header>\n{body}</section>"
