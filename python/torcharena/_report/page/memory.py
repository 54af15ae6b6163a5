"""The part of the page that says where one device's memory went."""

from collections.abc import Iterator, Sequence

from ..peak import PeakRow, Profile, by, modules, on, refuge, total
from ..text import counted
from . import chart, flame
from .markup import place, section, share, size, table, text

MOST_LINES = 12


def sections(profile: Profile, device: str) -> Iterator[str]:
    peak, before = on(device, profile.peak), on(device, profile.before)
    name = text(device)
    yield _figures(device, peak, before, profile.spilled.get(device, 0))
    for timeline in profile.timelines:
        if timeline.device == device:
            hint = "Stacked by the line that allocated it. Each line's figure is its highest."
            yield section(f"Memory over time on {name}", hint, chart.by_line(timeline))
    if peak:
        hint = "By role, module and line. Click a frame to zoom in, and the top one to zoom out."
        body = flame.render(peak, "peak") + _lines(peak)
        yield section(f"The peak on {name}", hint, body)
    if before:
        hint = "Training state, and tensors that variables name. It is no part of the peak."
        yield section(f"From before the block on {name}", hint, flame.render(before, "before"))


def _figures(device: str, peak: list[PeakRow], before: list[PeakRow], spilled: int) -> str:
    def figure(style: str, label: str, amount: int) -> str:
        return f"<div class='{style}'><dt>{text(label)}</dt><dd>{size(amount)}</dd></div>"

    figures = [figure("first", f"Peak on {device}", total(peak))]
    figures += (
        figure(f"role {role}", f"{role} · {share(total(part), total(peak))}", total(part))
        for role, part in by(lambda row: row.role, peak).items()
    )
    if before:
        figures.append(figure("beside", "from before", total(before)))
    if spilled:
        figures.append(figure("beside", f"spilled to {refuge(device)}", spilled))
    return f"<dl>{''.join(figures)}</dl>"


def _tag(role: str) -> str:
    return f"<span class='tag {role}'><i></i>{role}</span>"


def _lines(peak: Sequence[PeakRow]) -> str:
    groups, whole = list(by(lambda row: (row.born, row.role), peak).items()), total(peak)

    def numbers(rows: Sequence[PeakRow]) -> list[str]:
        storages = sum(row.count for row in rows)
        return [f"{storages:,}", size(total(rows)), text(share(total(rows), whole))]

    rows = [
        [place(born), _tag(role), text(modules(part)), *numbers(part)]
        for (born, role), part in groups[:MOST_LINES]
    ]
    if rest := groups[MOST_LINES:]:
        others = [row for _, part in rest for row in part]
        rows.append([counted(len(rest), "more row"), "", "", *numbers(others)])
    lines = table(["Line", "Role", "Module"], ["Storages", "Size", "Share"], rows)
    return f"<details><summary>The largest lines</summary>{lines}</details>"
