"""The part of the page that opens it: the whole job, and the advice."""

from collections.abc import Iterator, Sequence

from ..advice import Advice
from ..job import MOST_PROCESSES, PARTS, Job
from . import chart
from .chart import Band
from .markup import place, section, share, size, table, text


def sections(job: Job) -> Iterator[str]:
    if ending := job.ending():
        yield f"<p class='verdict alarm'><b>{text(ending)}</b></p>"
    figures = [f"<div class=first><dt>The job's peak</dt><dd>{size(job.peak_bytes)}</dd></div>"]
    figures += (
        f"<div class='role {_style(part)}'><dt>{_name(part)} · "
        f"{text(share(amount, job.peak_bytes))}</dt><dd>{size(amount)}</dd></div>"
        for part, amount in job.largest_parts
        if amount * 100 >= job.peak_bytes
    )
    yield f"<dl>{''.join(figures)}</dl>"
    seconds, limit = [it.seconds for it in job.timeline], job.paging.limit_bytes
    bands = [
        Band(_style(part), _name(part), f"<b>{_name(part)}</b> {text(meaning)}", sizes)
        for part, meaning in PARTS.items()
        if any(sizes := [moment.parts[part] for moment in job.timeline])
    ]
    if bands:
        remarks = f"<p class='quiet remarks'>{text(' '.join(job.remarks()))}</p>"
        hint = "All processes together. Each kind's figure is its highest."
        yield section("The job by kind", hint, chart.stacked(seconds, bands, limit) + remarks)


def processes(job: Job) -> Iterator[str]:
    if len(job.processes) < 2:
        return
    names = {name for moment in job.timeline for name in moment.processes}
    series = {name: [it.processes.get(name, 0) for it in job.timeline] for name in sorted(names)}
    shown = sorted(series, key=lambda name: -max(series[name]))[:MOST_PROCESSES]
    bands = [Band(f"band{n}", it, f"<b>{text(it)}</b>", series[it]) for n, it in enumerate(shown)]
    rest = [
        sum(moment.parts.values()) - sum(moment.processes.get(name, 0) for name in shown)
        for moment in job.timeline
    ]
    name = "files" + ", and other processes" * (len(shown) < len(series))
    plot = chart.stacked(
        [moment.seconds for moment in job.timeline],
        [Band("rest", name, name, rest), *bands],
        job.paging.limit_bytes,
    )
    rows = (
        [text(it.name), str(it.pid), *map(size, (it.peak_bytes, it.own_bytes, it.copied_bytes))]
        for it in job.processes
    )
    listing = table(["Process"], ["Pid", "Peak in top", "Its own", "Copied"], rows)
    body = f"{plot}<details><summary>{len(job.processes)} processes</summary>{listing}</details>"
    yield section("The job by process", "Shared pages count once.", body)


def advice(pieces: Sequence[Advice]) -> Iterator[str]:
    cards = "\n".join(
        f"<article class=advice><h3>{text(it.heading)}</h3><p>{text(it.text)}</p>"
        + (f"<p>{place(it.line)}</p>" if it.line else "")
        + "</article>"
        for it in pieces
    )
    if cards:
        yield section("What to change", "Each saving is an estimate, for that change alone.", cards)


def _name(part: str) -> str:
    return part.replace("_", " ")


def _style(part: str) -> str:
    return "rest" if part == "other" else f"band{list(reversed(PARTS)).index(part)}"
