"""Memory over time, stacked by line."""

from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from ..peak import Timeline
from ..text import counted
from .markup import place, size, text

# The style sheet has a colour for each.
MOST_BANDS = 8
LEFT, RIGHT, TOP, BOTTOM = 66, 1056, 22, 242


class Band(NamedTuple):
    style: str
    name: str
    legend: str
    sizes: Sequence[int]


def by_line(timeline: Timeline) -> str:
    bands = _bands(timeline)
    legend = _legend(bands)
    # What is steady goes to the bottom, so that what comes and goes does not shake it.
    bands.sort(key=lambda band: sum(abs(a - b) for a, b in pairwise(band.sizes)) / max(band.sizes))
    return f"<div class=chart>{_plot(timeline.seconds, bands)}{legend}</div>"


def stacked(seconds: Sequence[float], bands: Sequence[Band], limit: int | None) -> str:
    """From the bottom up, with the limit as a line."""
    return f"<div class=chart>{_plot(seconds, bands, limit)}{_legend(bands[::-1])}</div>"


def _legend(bands: Sequence[Band]) -> str:
    items = "".join(
        f"<li class={band.style}><i></i><span>{band.legend}</span>"
        f"<em>{size(max(band.sizes))}</em></li>"
        for band in bands
    )
    return f"<ul>{items}</ul>"


def in_total(points: Sequence[tuple[float, int]]) -> str:
    """For a report that has no profile. Each point is a time and the bytes then."""
    seconds, sizes = zip(*points, strict=True)
    return f"<div class=chart>{_plot(seconds, [Band('band0', 'live bytes', '', sizes)])}</div>"


def _bands(timeline: Timeline) -> list[Band]:
    tracks = timeline.tracks
    lines = sorted((it for it in tracks if it and any(tracks[it])), key=lambda it: -max(tracks[it]))
    shown = lines[:MOST_BANDS]
    bands = [Band(f"band{n}", str(it), place(it), tracks[it]) for n, it in enumerate(shown)]
    others = (sizes for line, sizes in tracks.items() if line not in shown)
    if any(rest := [sum(column) for column in zip(*others, strict=True)]):
        name = "elsewhere" if None in tracks else counted(len(lines) - len(shown), "more line")
        bands.append(Band("rest", name, name, rest))
    return bands


def _plot(seconds: Sequence[float], bands: Sequence[Band], limit: int | None = None) -> str:
    totals, layers = [0] * len(seconds), []
    for band in bands:
        totals = [below + own for below, own in zip(totals, band.sizes, strict=True)]
        layers.append((band, totals))
    end, peak = seconds[-1] or 1e-6, max(totals)
    # A limit that is far above would flatten the rest.
    limit = limit if limit and limit <= 3 * peak else None
    top = max(peak, limit or 0)

    def x(time: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * time / end, 1)

    def y(height: int) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * height / (top or 1), 1)

    def outline(heights: list[int]) -> str:
        levels = [y(height) for height in heights]
        steps = zip(seconds, levels, [*levels[1:], None], strict=True)
        return "".join(f"V{level}H{x(time)}" for time, level, then in steps if level != then)

    parts = [
        f"<path class=rule d='M{LEFT} {y(height)}H{RIGHT}'/>"
        f"<text x={LEFT - 8} y={y(height) + 4} text-anchor=end>{label}</text>"
        for height, label in _size_ticks(top)
    ]
    parts += (
        f"<text x={x(time)} y={BOTTOM + 18} text-anchor=middle>{label}</text>"
        for time, label in _time_ticks(end)
    )
    # Each area reaches the axis, and is covered by the ones below it. That leaves no seams.
    parts += (
        f"<path class={band.style} d='M{LEFT} {BOTTOM}{outline(heights)}V{BOTTOM}Z'>"
        f"<title>{text(band.name)}: up to {size(max(band.sizes))}</title></path>"
        for band, heights in reversed(layers)
    )
    if limit:
        parts.append(
            f"<path class=limit d='M{LEFT} {y(limit)}H{RIGHT}'/>"
            f"<text class=limit x={LEFT + 6} y={y(limit) + 14}>limit {size(limit)}</text>"
        )
    if peak:
        index = totals.index(peak)
        at = x((seconds[index] + (seconds[index - 1] if index else 0)) / 2)
        anchor, shift = ("end", -8) if at > (LEFT + RIGHT) / 2 else ("start", 8)
        parts.append(
            f"<path class=marker d='M{at} {TOP - 16}V{BOTTOM}'/>"
            f"<text class=peak x={at + shift:.1f} y={TOP - 7} text-anchor={anchor}>"
            f"peak {size(peak)}</text>"
        )
    return (
        f"<svg viewBox='0 0 {RIGHT + 24} {BOTTOM + 26}' role=img "
        f"aria-label='Memory over time'>{''.join(parts)}</svg>"
    )


def _round_step(span: float, most: int) -> int:
    steps: Iterator[int] = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return next(step for step in steps if span <= step * most)


def _size_ticks(peak: int) -> Iterator[tuple[int, str]]:
    units = [(1 << 10 * n, name) for n, name in enumerate(["B", "KiB", "MiB", "GiB", "TiB"])]
    unit, name = max((it for it in units if 3 * it[0] <= peak), default=units[0])
    for number in range(0, peak // unit + 1, _round_step(peak / unit, 5)):
        yield number * unit, f"{number} {name}" if number else "0"


def _time_ticks(end: float) -> Iterator[tuple[float, str]]:
    units = [(1e-6, "µs"), (1e-3, "ms"), (1.0, "s"), (60.0, "min"), (3600.0, "h")]
    unit, name = max((it for it in units if 4 * it[0] <= end), default=units[0])
    for number in range(0, int(end / unit) + 1, _round_step(end / unit, 10)):
        yield number * unit, f"{number} {name}" if number else "0"
