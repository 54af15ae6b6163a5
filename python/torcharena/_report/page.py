"""A report as one HTML page, with no script and no other file."""

import html
from collections.abc import Iterator, Sequence

from .._lines import Line, rank_prefix
from .._loader.extension import native
from .model import ArenaRow, Contents, Group
from .text import WAYS, summary

STYLE = """
:root { color-scheme: light dark; --accent: #2f6fde; --rule: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.35rem } h2 { font-size: 1.1rem; margin-top: 2rem }
table { border-collapse: collapse; width: 100% }
th, td { border-bottom: 1px solid var(--rule); padding: .4rem .6rem; vertical-align: top }
th, td { text-align: left } .number { text-align: right; white-space: nowrap }
code { font-size: .87em; overflow-wrap: anywhere } .quiet { opacity: .7 }
svg { width: 100% } svg text { fill: currentColor; font-size: 12px }
"""
SECTIONS = {"leak": "Leaks", "state": "Training state", "live": "Alive but not growing"}


def _text(value: object) -> str:
    return html.escape(str(value).encode(errors="backslashreplace").decode())


def _place(line: Line | None) -> str:
    if line is None:
        return "unknown"
    return f"{_text(line)}<br><code class=quiet>{_text(line.source)}</code>"


def _table(texts: list[str], numbers: list[str], rows: Iterator[list[str]]) -> str:
    def row(tag: str, cells: list[str]) -> str:
        kinds = [""] * len(texts) + [" class=number"] * len(numbers)
        pairs = zip(kinds, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in pairs) + "</tr>"

    return f"<table>{row('th', texts + numbers)}{''.join(row('td', it) for it in rows)}</table>"


def _group(group: Group) -> list[str]:
    born = _place(group.born)
    if group.stack:
        born += (
            f"<details><summary>Stack</summary>{'<br>'.join(map(_place, group.stack))}</details>"
        )
    holder = f"<code>{_text(group.holder)}</code>" if group.holder else "native code"
    if group.remedy:
        holder += f"<br>{_text(group.remedy)}"
    pinned = native.format_size(group.pinned_bytes)
    if group.pinned_by:
        pinned += f"<br><span class=quiet>{WAYS[group.pinned_by]}</span>"
    return [born, holder, f"{group.count:,}", native.format_size(group.direct_bytes), pinned]


def _tree(arenas: Sequence[ArenaRow]) -> Iterator[list[str]]:
    waiting = list(arenas)
    work: list[tuple[ArenaRow, int]] = []
    while work or waiting:
        row, depth = work.pop() if work else (waiting.pop(0), 0)
        work += [(child, depth + 1) for child in reversed(waiting) if child.parent == row.line]
        waiting = [other for other in waiting if other.parent != row.line]
        name = f"<b>{_text(row.name)}</b> " if row.name else ""
        counts = (row.passes, row.born, row.released, row.kept, row.escaped)
        yield [
            f"<div style='margin-left: {1.5 * depth}em'>{name}{_text(row.line)}</div>",
            *(f"{count:,}" for count in counts),
            native.format_size(row.peak_bytes),
        ]


def _chart(timeline: Sequence[tuple[float, int]]) -> str:
    left, right, top, bottom = 75, 990, 10, 210
    end, peak = timeline[-1][0] or 1.0, max(size for _, size in timeline) or 1
    points = " ".join(
        f"{left + (right - left) * time / end:.1f},{bottom - (bottom - top) * size / peak:.1f}"
        for time, size in timeline
    )
    scale = "".join(
        f"<path d='M{left} {y}H{right}' stroke='#8884'/>"
        f"<text x={left - 8} y={y + 4} text-anchor=end>{native.format_size(size)}</text>"
        for y, size in ((top, peak), ((top + bottom) // 2, peak // 2), (bottom, 0))
    )
    return (
        f"<svg viewBox='0 0 1000 235' role=img aria-label='Live bytes over time'>{scale}"
        f"<polygon points='{points} {right},{bottom}' fill='var(--accent)' opacity='.15'/>"
        f"<polyline points='{points}' fill=none stroke='var(--accent)' stroke-width='1.5'/>"
        f"<text x={left} y=228>0 s</text>"
        f"<text x={right} y=228 text-anchor=end>{end:.2f} s</text></svg>"
    )


def render(report: Contents) -> str:
    title = _text(rank_prefix(report.rank) + report.title)
    body = [f"<h1>{title}</h1><p>{_text(summary(report))}</p>"]
    if report.timeline:
        body.append(f"<h2>Memory over time</h2>{_chart(report.timeline)}")
    for kind, heading in SECTIONS.items():
        if groups := [group for group in report.groups if group.kind == kind]:
            table = _table(["Born", "Held by"], ["Count", "Direct", "Pinned"], map(_group, groups))
            body.append(f"<h2>{heading}</h2>{table}")
    if report.arenas:
        numbers = ["Passes", "Born", "Released", "Kept", "Escaped", "Peak"]
        body.append(f"<h2>Arenas</h2>{_table(['Arena'], numbers, _tree(report.arenas))}")
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        "<!doctype html><html lang=en><meta charset=utf-8>"
        '<meta name=viewport content="width=device-width, initial-scale=1">'
        f'<meta http-equiv=Content-Security-Policy content="{policy}">'
        f"<title>{title}</title><style>{STYLE}</style>\n" + "\n".join(body) + "\n</html>\n"
    )
