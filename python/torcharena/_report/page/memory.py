"""The part of the page that says where one device's memory went."""

import itertools
from collections.abc import Iterator, Sequence

from ..gpus import Gpu
from ..peak import PeakRow, Profile, by, by_line, modules, on, refuge, total
from ..text import counted
from . import chart, flame
from .markup import place, section, share, size, table, text

MOST_LINES = 12


def sections(profile: Profile, device: str) -> Iterator[str]:
    peak, before = on(device, profile.peak), on(device, profile.before)
    name = text(device + profile.where)
    yield _figures(device, profile.where, peak, before, profile.spilled.get(device, 0))
    yield from (_in_nvidia_smi(gpu, name) for gpu in profile.gpus if gpu.device == device)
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


def arrays(rows: Sequence[PeakRow]) -> Iterator[str]:
    cells = ([_place(part[0]), text(part[0].process), size(total(part))] for part in by_line(rows))
    if rows:
        body = table(["Line", "Process"], ["Size"], itertools.islice(cells, MOST_LINES))
        yield section("NumPy's arrays", "At their own peak.", body)


def _in_nvidia_smi(gpu: Gpu, name: str) -> str:
    rows = (
        [part.replace("_", " "), text(gpu.meaning(part)), size(it), text(share(it, gpu.peak_bytes))]
        for part, it in gpu.parts.items()
    )
    hint = f"The process reached {size(gpu.peak_bytes)} there."
    return section(
        f"What nvidia-smi shows on {name}", hint, table(["Part", ""], ["Size", "Share"], rows)
    )


def _place(row: PeakRow) -> str:
    inner = f"<br><span class=quiet>in</span> {place(row.library_line)}" if row.library_line else ""
    return place(row.born) + inner


def _figures(
    device: str, where: str, peak: list[PeakRow], before: list[PeakRow], spilled: int
) -> str:
    def figure(style: str, label: str, amount: int) -> str:
        return f"<div class='{style}'><dt>{text(label)}</dt><dd>{size(amount)}</dd></div>"

    figures = [figure("first", f"Peak on {device}{where}", total(peak))]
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
    groups, whole = by_line(peak), total(peak)

    def numbers(rows: Sequence[PeakRow]) -> list[str]:
        storages = sum(row.count for row in rows)
        return [f"{storages:,}", size(total(rows)), text(share(total(rows), whole))]

    rows = [
        [_place(part[0]), _tag(part[0].role), text(modules(part)), *numbers(part)]
        for part in groups[:MOST_LINES]
    ]
    if rest := groups[MOST_LINES:]:
        others = [row for part in rest for row in part]
        rows.append([counted(len(rest), "more row"), "", "", *numbers(others)])
    lines = table(["Line", "Role", "Module"], ["Storages", "Size", "Share"], rows)
    return f"<details><summary>The largest lines</summary>{lines}</details>"
