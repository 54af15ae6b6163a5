"""The part of the page that lists what is alive, and the arenas."""

from collections.abc import Iterator, Sequence

from ..model import ArenaRow, Contents, Group, by_device
from ..text import LIVE, WAYS, counted, elsewhere, graph_nodes, total
from .markup import place, section, size, table, text

MOST_LEAKS = 50
MOST_ROWS = 100


def sections(report: Contents) -> Iterator[str]:
    is_listing = report._outcome in ("alive", "added")
    if leaks := report.leaks:
        heading = "What kept growing" if report._outcome == "grew" else "Leaks"
        cards = "\n".join(map(_leak, leaks[:MOST_LEAKS])) + _rest(leaks[MOST_LEAKS:])
        yield section(heading, text(total(leaks)), cards)
    others = report._outcome.capitalize() if is_listing else "Alive but not growing"
    for heading, groups in (
        (LIVE[True].capitalize(), [it for it in report._of_kind("live") if it.is_filling]),
        (others, [it for it in report._of_kind("live") if not it.is_filling]),
        ("Training state", report._of_kind("state")),
    ):
        for part in by_device(groups).values():
            rows = table(["Held by", "Born"], ["Count", "Direct", "Pinned"], _rows(part))
            summary = f"<summary>{counted(len(part), 'group')}</summary>"
            body = (
                f"<details{' open' * is_listing}>{summary}{rows}{_rest(part[MOST_ROWS:])}</details>"
            )
            yield section(heading, text(total(part)), body)
    if len(report.arenas) > 1 or (report.arenas and not report.peak):
        numbers = ["Passes", "Born", "Released", "Kept", "Escaped", "Peak on cpu"]
        yield section("Arenas", "", table(["Arena"], numbers, _tree(report.arenas)))


def _holder(group: Group) -> str:
    return f"<code class=holder>{text(group.holder)}</code>" if group.holder else "native code"


def _leak(group: Group) -> str:
    rate, pinned = group.bytes_per_pass, group.pinned_by
    facts = {
        "Process": elsewhere(group) and text(group.process),
        "Born": group.born and place(group.born),
        "Pins from": group.pinned_born not in (None, group.born) and place(group.pinned_born),
        "Held by": _holder(group),
        "Bytes": pinned
        and f"{size(group.direct_bytes)} direct, {size(group.pinned_bytes)} pinned in "
        f"{counted(group.pinned_count, 'storage')} through {WAYS[pinned]}",
        "Graph": graph_nodes(group.graph_nodes),
        "Remedy": group.remedy and text(group.remedy),
        "Stack": group.stack
        and f"<details><summary>{counted(len(group.stack), 'frame')}</summary>"
        f"{'<br>'.join(map(place, group.stack))}</details>",
    }
    rows = "".join(f"<tr><th>{name}</th><td>{it}</td></tr>" for name, it in facts.items() if it)
    heading = text(total([group])) + (f", growing by {size(rate)} a pass" if rate else "")
    return f"<article><h3>{heading}</h3><table>{rows}</table></article>"


def _rows(groups: Sequence[Group]) -> Iterator[list[str]]:
    for group in groups[:MOST_ROWS]:
        pins = group.pinned_by and f"pins through {WAYS[group.pinned_by]}"
        notes = map(text, filter(None, (elsewhere(group), pins, graph_nodes(group.graph_nodes))))
        holder = _holder(group) + "".join(f"<br><span class=quiet>{note}</span>" for note in notes)
        count = "at least " * group.is_lower_bound + f"{group.count:,}"
        yield [holder, place(group.born), count, size(group.direct_bytes), size(group.pinned_bytes)]


def _rest(groups: Sequence[Group]) -> str:
    if not groups:
        return ""
    return (
        f"<p class=quiet>And {text(total(groups))} in {counted(len(groups), 'smaller group')}.</p>"
    )


def _tree(arenas: Sequence[ArenaRow]) -> Iterator[list[str]]:
    waiting = list(arenas)
    work: list[tuple[ArenaRow, int]] = []
    while work or waiting:
        row, depth = work.pop() if work else (waiting.pop(0), 0)
        work += [(child, depth + 1) for child in reversed(waiting) if child.parent == row.line]
        waiting = [other for other in waiting if other.parent != row.line]
        name = f"<b>{text(row.name)}</b> " if row.name else ""
        counts = (row.passes, row.born, row.released, row.kept, row.escaped)
        yield [
            f"<div style='margin-left:{1.5 * depth}em'>{name}{text(row.line)}</div>",
            *(f"{count:,}" for count in counts),
            size(row.peak_bytes),
        ]
