"""A report as text."""

from collections.abc import Iterable, Iterator, Sequence

from .._lines import line_table, rank_prefix
from .._loader.extension import native
from .growth import LEAK_BYTES, MIB, NODE_BYTES
from .model import Contents, Group, by_device

MOST_GROUPS = 20
# Beside a verdict, this many of the groups that are not leaks are listed.
MOST_OTHERS = 5
WAYS = {
    "graph": "an autograd graph",
    "view": "views",
    "numpy": "NumPy arrays",
    "grad": "gradients",
}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _each_device(texts: Iterable[tuple[str, str]]) -> str:
    pairs = list(texts)
    if [device for device, _ in pairs] == ["cpu"]:
        return pairs[0][1]
    return " and ".join(f"{text} on {device}" for device, text in pairs)


def total(groups: Sequence[Group]) -> str:
    """Such as "at least 2.0 MiB in 3 objects on cuda:0". Devices are never added together."""

    def of(groups: list[Group]) -> str:
        size = native.format_size(sum(group.total_bytes for group in groups))
        bound = "at least " if any(group.is_lower_bound for group in groups) else ""
        return f"{bound}{size} in {counted(sum(group.count for group in groups), 'object')}"

    return _each_device((device, of(part)) for device, part in by_device(groups).items())


def _sizes(sizes: Iterable[tuple[str, int]]) -> str:
    return _each_device((device, native.format_size(size)) for device, size in sizes if size)


def graph_nodes(group: Group) -> str | None:
    """For a graph whose nodes are worth a mention."""
    return _nodes(group.graph_nodes)


def _nodes(count: int) -> str | None:
    if (size := count * NODE_BYTES) < MIB:
        return None
    return f"{counted(count, 'autograd node')} (at least {native.format_size(size)} of host memory)"


def summary(report: Contents) -> str:
    leaks, outcome, parts = report.leaks, report._outcome, []
    if outcome == "measured" and report._profile:
        return report._profile.summary()
    if leaks:
        parts.append(
            f"tensors grew to {total(leaks)}" if outcome == "grew" else f"{total(leaks)} leaked"
        )
        pinned = [(it, sum(g.pinned_bytes for g in part)) for it, part in by_device(leaks).items()]
        if _sizes(pinned):
            parts[0] += f", of which {_sizes(pinned)} is pinned"
        if nodes := _nodes(sum(group.graph_nodes for group in leaks)):
            parts.append(f"they hold {nodes}")
    elif outcome in ("alive", "added"):
        parts.append(f"{total(report.groups) or 'no tensors'} {outcome}")
    else:
        is_unsure = report._resident_growth or any(it >= LEAK_BYTES for _, it in report._unseen)
        parts.append("no tensor kept growing" if is_unsure else "no leaks")
    if report._resident_growth:
        size = native.format_size(report._resident_growth)
        parts.append(f"resident memory grew by about {size} outside tensors")
    if state := report._of_kind("state"):
        parts.append(f"{total(state)} of training state")
    if (live := report._of_kind("live")) and outcome not in ("alive", "added"):
        parts.append(f"{total(live)} alive but not growing")
    if outcome in ("alive", "added") and any(it.is_lower_bound for it in report.groups):
        parts.append("the bytes of sparse and oneDNN tensors cannot be told")
    if report._unseen:
        parts.append(f"{_sizes(report._unseen)} more that no Python object leads to")
    if report._hidden:
        parts.append(f"{counted(report.suppressed, 'group')} suppressed ({total(report._hidden)})")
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
    if nodes := graph_nodes(group):
        yield f"  graph     {nodes}"
    yield from line_table(*(("stack" if n == 0 else "", it) for n, it in enumerate(group.stack)))
    yield f"  remedy    {group.remedy}"


def _rows(groups: Sequence[Group]) -> Iterator[str]:
    """One line for each group."""
    totals = [total([group]) for group in groups]
    for group, amount in zip(groups, totals, strict=True):
        notes = [
            group.kind == "state" and "training state",
            group.born and f"born {group.born}",
            group.pinned_by
            and f"pins {native.format_size(group.pinned_bytes)} through {WAYS[group.pinned_by]}",
            graph_nodes(group),
        ]
        detail = "; ".join(note for note in notes if note)
        row = f"  {amount:<{max(map(len, totals))}}  {group.holder or 'native code'}"
        yield row + (f"  ({detail})" if detail else "")


def _rest(groups: Sequence[Group]) -> list[str]:
    return [f"... and {total(groups)} in {counted(len(groups), 'smaller group')}"] if groups else []


def render(report: Contents) -> str:
    lines, leaks = [rank_prefix(report.rank) + report.title], report.leaks
    if report._profile:
        lines += ["", *report._profile.text_lines()]
    for group in leaks[:MOST_GROUPS]:
        lines += ["", *_group(group)]
    if leaks[MOST_GROUPS:]:
        lines += ["", *_rest(leaks[MOST_GROUPS:])]
    is_listing = report._outcome in ("alive", "added")
    most = MOST_GROUPS if is_listing else MOST_OTHERS
    for others in by_device(group for group in report.groups if group.kind != "leak").values():
        lines += [""] if is_listing else ["", "The largest groups that are not leaks:"]
        lines += [*_rows(others[:most]), *(f"  {it}" for it in _rest(others[most:]))]
    lines += ["", f"Summary: {summary(report)}"]
    # A name or a source line must not be able to drive the terminal.
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in it) for it in lines)
