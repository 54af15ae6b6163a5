"""A comparison as text. Devices are never added together."""

from collections.abc import Iterator

from ..._native import format_size
from .changes import Change, Comparison
from .reading import Saved, devices_of

MOST_ROWS = 10


def render(old: Saved, new: Saved) -> list[str]:
    comparison, devices = Comparison(old, new), devices_of(old, new)
    lines = [f"From {old.file} to {new.file}"]
    if old.parts is not None and new.parts is not None:
        parts = [
            Change(old.parts.get(name, 0), new.parts.get(name, 0), name)
            for name in old.parts | new.parts
        ]
        lines += ["", _heading("The job's peak", _total(parts)), *_largest("part", parts)]
    for device in devices:
        lines += ["", *_peak(old, new, comparison, device)]
    for device in devices:
        if leaks := comparison.groups(device, are_leaks=True):
            lines += ["", _heading(f"Leaks on {device}", _total(leaks))]
            lines += _table("leak", leaks, [])
    if not any(group.is_leak for group in old.groups + new.groups):
        lines += ["", "Neither report has a leak."]
    for saved in (it for it in (old, new) if it.suppressed):
        lines.append(f"Left out: the leaks that {saved.file} suppressed ({saved.suppressed:,}).")
    return lines


def _peak(old: Saved, new: Saved, comparison: Comparison, device: str) -> Iterator[str]:
    before, after = old.peak_on(device), new.peak_on(device)
    if before is None or after is None:
        sizes = ("not recorded" if size is None else format_size(size) for size in (before, after))
        yield f"Peak on {device}: {' -> '.join(sizes)}"
        # That is all that a snapshot has to compare.
        if before is after and (live := comparison.groups(device, are_leaks=False)):
            yield from ("", _heading(f"Live tensors on {device}", _total(live)))
            yield from _largest("group", live)
        return
    yield _heading(f"Peak on {device}", Change(before, after, ""))
    if lacking := [saved.file for saved in (old, new) if saved.rows is None]:
        yield f"  There are no roles, modules or lines in {' or '.join(lacking)}."
        return
    yield from _largest("role", comparison.roles(device))
    yield from _largest("module", comparison.modules(device))
    yield from _largest("line", comparison.lines(device))


def _heading(title: str, total: Change) -> str:
    sizes = f"{title}: {format_size(total.old)} -> {format_size(total.new)}"
    if not total.growth:
        return f"{sizes}, no change"
    percent = f", {total.growth / total.old:+,.1%}" if total.old else ""
    return f"{sizes}, {_signed(total.growth)} ({total.growth:+,} B{percent})"


def _largest(subject: str, changes: list[Change]) -> list[str]:
    """The rows that are not listed are summed, so that each column adds up to its heading."""
    changed = sorted(
        (it for it in changes if it.growth), key=lambda it: (-abs(it.growth), it.label)
    )
    if not changed:
        return []
    smaller, same = changed[MOST_ROWS:], [it for it in changes if not it.growth]
    rest = [
        _total(part, f"({len(part):,} {words})")
        for part, words in ((smaller, "more changed"), (same, "unchanged"))
        if part
    ]
    return _table(subject, changed[:MOST_ROWS], rest)


def _table(subject: str, changes: list[Change], rest: list[Change]) -> list[str]:
    rows = [("old", "new", "change", "in bytes", subject)]
    for it in sorted(changes, key=lambda it: (-it.growth, it.label)) + rest:
        exact = f"{it.growth:+,}" if it.growth else "0"
        rows.append((format_size(it.old), format_size(it.new), _signed(it.growth), exact, it.label))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    return ["", *("  ".join(["", *map(str.rjust, row, widths), row[-1]]) for row in rows)]


def _total(changes: list[Change], label: str = "") -> Change:
    return Change(sum(it.old for it in changes), sum(it.new for it in changes), label)


def _signed(size: int) -> str:
    return f"{'+' if size > 0 else '-' if size else ''}{format_size(abs(size))}"
