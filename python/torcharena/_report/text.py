"""A report as text."""

from collections.abc import Iterable, Iterator, Sequence

from .. import _native as native
from .._lines import line_table, rank_prefix
from . import advice
from .model import Contents, Group, by_device
from .peak import largest_lines, notable
from .thresholds import LEAK_BYTES, MIB, NODE_BYTES, WATCHED_TENSOR_BYTES

MOST_GROUPS = 20
# Beside a verdict, this many of the groups that are not leaks are listed.
MOST_OTHERS = 5
WAYS = {
    "graph": "an autograd graph",
    "view": "views",
    "numpy": "NumPy arrays",
    "grad": "gradients",
}
LIVE = {True: "still growing, towards a bound", False: "alive but not growing"}


def printable(line: str) -> str:
    """A name or a source line must not be able to drive the terminal."""
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in line)


def elsewhere(group: Group) -> str | None:
    """Its process, unless that goes without saying."""
    return None if group.process == "main" else group.process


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


def graph_nodes(count: int) -> str | None:
    """For a graph whose nodes are worth a mention."""
    if (size := count * NODE_BYTES) < MIB:
        return None
    return f"{counted(count, 'autograd node')} (at least {native.format_size(size)} of host memory)"


def summary(report: Contents) -> str:
    leaks, outcome, parts = report.leaks, report._outcome, []
    if outcome == "measured" and report._profiles:
        return report._profiles[0].summary()
    if leaks:
        kinds = " and ".join(dict.fromkeys(group.members for group in leaks))
        parts.append(
            f"{kinds} grew to {total(leaks)}" if outcome == "grew" else f"{total(leaks)} leaked"
        )
        pinned = [(it, sum(g.pinned_bytes for g in part)) for it, part in by_device(leaks).items()]
        if _sizes(pinned):
            parts[0] += f", of which {_sizes(pinned)} is pinned"
        if nodes := graph_nodes(sum(group.graph_nodes for group in leaks)):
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
    for is_filling, words in LIVE.items() if outcome not in ("alive", "added") else ():
        if live := [it for it in report._of_kind("live") if it.is_filling == is_filling]:
            parts.append(f"{total(live)} {words}")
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
    if process := elsewhere(group):
        yield f"  process   {process}"
    pins_from = group.pinned_born if group.pinned_born != group.born else None
    yield from line_table(("born", group.born), ("pins from", pins_from))
    yield f"  held by   {group.holder or 'native code'}"
    if group.pinned_by:
        yield (
            f"  bytes     {size(group.direct_bytes)} direct, {size(group.pinned_bytes)} pinned "
            f"in {counted(group.pinned_count, 'storage')} through {WAYS[group.pinned_by]}"
        )
    if nodes := graph_nodes(group.graph_nodes):
        yield f"  graph     {nodes}"
    yield from line_table(*(("stack" if n == 0 else "", it) for n, it in enumerate(group.stack)))
    yield f"  remedy    {group.remedy}"


def _rows(groups: Sequence[Group]) -> Iterator[str]:
    """One line for each group."""
    totals = [total([group]) for group in groups]
    for group, amount in zip(groups, totals, strict=True):
        notes = [
            elsewhere(group),
            group.kind == "state" and "training state",
            group.members != "tensors" and group.members,
            group.is_filling and LIVE[True],
            group.born and f"born {group.born}",
            group.pinned_by
            and f"pins {native.format_size(group.pinned_bytes)} through {WAYS[group.pinned_by]}",
            graph_nodes(group.graph_nodes),
        ]
        detail = "; ".join(note for note in notes if note)
        row = f"  {amount:<{max(map(len, totals))}}  {group.holder or 'native code'}"
        yield row + (f"  ({detail})" if detail else "")


def _rest(groups: Sequence[Group]) -> list[str]:
    return [f"... and {total(groups)} in {counted(len(groups), 'smaller group')}"] if groups else []


def _cost_of_watching(report: Contents) -> Iterator[str]:
    count = sum(group.count for group in report.groups if group.members == "tensors")
    if (cost := count * WATCHED_TENSOR_BYTES) >= LEAK_BYTES:
        size = native.format_size(cost)
        yield f"Watching {count:,} live tensors takes up to {size} of the part called other."


def render(report: Contents) -> str:
    lines, leaks = [rank_prefix(report.rank) + report.title], report.leaks
    if report._job:
        lines += ["", *report._job.text_lines(), *_cost_of_watching(report)]
    if report.advice:
        lines += ["", "What to change, each by itself:", *advice.text_lines(report.advice)]
    for profile in notable(report._profiles):
        lines += ["", *details] if (details := list(profile.text_lines())) else []
    if arrays := report._large_arrays:
        lines += ["", "NumPy's arrays at their peak:", *largest_lines(arrays, has_roles=False)]
    if leaks and report._job:
        lines += ["", "Leaks, or what kept growing to the end:"]
    for group in leaks[:MOST_GROUPS]:
        lines += ["", *_group(group)]
    if leaks[MOST_GROUPS:]:
        lines += ["", *_rest(leaks[MOST_GROUPS:])]
    is_listing = report._outcome in ("alive", "added")
    most = MOST_GROUPS if is_listing else MOST_OTHERS
    devices = by_device(group for group in report.groups if group.kind != "leak").values()
    for number, others in enumerate(devices):
        lines += [""] if is_listing or number else ["", "The largest groups that are not leaks:"]
        lines += [*_rows(others[:most]), *(f"  {it}" for it in _rest(others[most:]))]
    lines += ["", f"Summary: {summary(report)}"]
    return "\n".join(map(printable, lines))
