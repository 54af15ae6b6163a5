"""A report as text."""

from collections.abc import Iterator, Sequence

from .._lines import line_table, rank_prefix
from .._loader.extension import native
from .model import Contents, Group

MOST_GROUPS = 20
WAYS = {
    "graph": "an autograd graph",
    "view": "views",
    "numpy": "NumPy arrays",
    "grad": "gradients",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def total(groups: Sequence[Group]) -> str:
    size = native.format_size(sum(group.total_bytes for group in groups))
    return f"{size} in {counted(sum(group.count for group in groups), 'object')}"


def summary(report: Contents) -> str:
    leaks = report.leaks
    pinned = native.format_size(sum(group.pinned_bytes for group in leaks))
    parts = [f"{total(leaks)} leaked" if leaks else "no leaks"]
    if any(group.pinned_bytes for group in leaks):
        parts[0] += f", of which {pinned} is pinned"
    if state := report._of_kind("state"):
        parts.append(f"{total(state)} of training state")
    if live := report._of_kind("live"):
        parts.append(f"{total(live)} alive but not growing")
    if report.suppressed:
        parts.append(f"{counted(report.suppressed, 'group')} suppressed")
    return "; ".join(parts) + "."


def _group(group: Group) -> Iterator[str]:
    size, rate = native.format_size, group.bytes_per_pass
    yield total([group]) + (f", growing by {size(rate)} a pass" if rate else "")
    elsewhere = group.pinned_born if group.pinned_born != group.born else None
    yield from line_table(("born", group.born), ("pins from", elsewhere))
    yield f"  held by   {group.holder or 'native code'}"
    if group.pinned_by:
        yield (
            f"  bytes     {size(group.direct_bytes)} direct, {size(group.pinned_bytes)} pinned "
            f"in {counted(group.pinned_count, 'storage')} through {WAYS[group.pinned_by]}"
        )
    yield from line_table(*(("stack" if n == 0 else "", it) for n, it in enumerate(group.stack)))
    yield f"  remedy    {group.remedy}"


def render(report: Contents) -> str:
    lines, leaks = [rank_prefix(report.rank) + report.title], report.leaks
    if report._profile:
        lines += ["", *report._profile.text_lines()]
    for group in leaks[:MOST_GROUPS]:
        lines += ["", *_group(group)]
    if rest := leaks[MOST_GROUPS:]:
        lines += ["", f"... and {total(rest)} in {counted(len(rest), 'smaller group')}"]
    lines += ["", f"Summary: {summary(report)}"]
    # A name or a source line must not be able to drive the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in it) for it in lines)
