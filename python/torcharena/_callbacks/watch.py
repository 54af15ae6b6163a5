"""Judges what the leak watch's censuses found, and warns."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from .._errors import LeakWarning
from .._loader.extension import native
from .._report import unseen
from .._report.growth import (
    LEAK_BYTES,
    LEAK_STEPS,
    is_bounded,
    is_filling,
    paired,
    uncharged_bytes,
    weight,
)
from .._report.model import Group, unseen_bytes
from .._report.remedies import remedy
from .._report.report import Report
from .warn import warn_at

# A census cannot see all that set it off, such as a kernel's caches.
LEAST_SURVIVING_BYTES = LEAK_BYTES * 3 // 4
# Half of the least that the process has grown by between the two censuses of a climb.
LEAST_CLIMBED_BYTES = LEAK_BYTES * 3 // 8

# The count of births at the last warning of a climb. Every arena that was running saw the same one.
_last_climb_warning = -1


def gpu_bytes() -> int | None:
    # Some allocators ask the driver, which would spoil a capture.
    if not torch.cuda.is_initialized() or native.Capture.any_is_open():
        return None
    try:
        every = map(torch.cuda.memory_stats_as_nested_dict, range(torch.cuda.device_count()))
        return sum(stats["allocated_bytes"]["all"]["current"] for stats in every)
    except RuntimeError:  # a pluggable allocator keeps no statistics
        return 0


def judge_watch(
    alarm: native.Alarm, findings: list[native.Finding], notes: dict[str, Any]
) -> native.Next:
    is_in_use = _was_a_model_used(findings, notes)
    if alarm.sign == native.Sign.SURVIVORS:
        return _judge_survivors(alarm, findings, notes, is_in_use)
    if alarm.sign == native.Sign.CLIMB:
        notes["climb"] = alarm.passes, findings, native.outside_pool(), _unseen(findings)
    elif "climb" in notes:
        return _judge_climb(alarm, findings, is_in_use, *notes.pop("climb"))
    return native.Next.WAIT


def _was_a_model_used(findings: list[native.Finding], notes: dict[str, Any]) -> bool:
    """Since the last look at this line."""
    if not any(found.is_state for found in findings):
        return False
    uses = native.listen_for_model_use()
    before, notes["uses"] = notes.get("uses", uses), uses
    return bool(uses > before)


def _is_expected(found: native.Finding, before: native.Finding | None, is_in_use: bool) -> bool:
    is_being_built = found.is_state and not is_in_use
    is_in_slots = before is not None and is_filling(before, found)
    return is_bounded(found) or found.is_one_forward or is_being_built or is_in_slots


def _judge_survivors(
    alarm: native.Alarm, findings: list[native.Finding], notes: dict[str, Any], is_in_use: bool
) -> native.Next:
    is_first = "survivors" not in notes
    then, earlier, was_unsure = notes.get("survivors", (0, [], False))
    growing, is_unsure = [], is_first
    for before, found in paired(earlier, findings):
        size = found.direct_bytes + found.pinned_bytes
        if _is_expected(found, before, is_in_use) or (before and weight(found) <= weight(before)):
            continue
        if found.birth_times >= LEAK_STEPS and (before or found.filled == found.slots):
            growing.append((found, size // (found.last_birth - found.first_birth + 1)))
        elif before and (gained := found.count - before.count) >= LEAK_STEPS:
            # Each pass replaces the members, so only their number tells of growth.
            growing.append((found, size // found.count * gained // max(alarm.passes - then, 1)))
        elif not before and found.count >= LEAK_STEPS:
            is_unsure = True
    notes["survivors"] = alarm.passes, findings, is_unsure
    if groups := _groups(alarm, growing, [weight(it) for it, _ in growing], LEAST_SURVIVING_BYTES):
        return _warn(alarm, groups)
    return native.Next.LOOK_SOON if is_unsure and not was_unsure else native.Next.WAIT


def _judge_climb(
    alarm: native.Alarm,
    findings: list[native.Finding],
    is_in_use: bool,
    then: int,
    earlier: list[native.Finding],
    outside_then: int | None,
    unseen_then: Counter[str],
) -> native.Next:
    global _last_climb_warning
    if alarm.measured_since < _last_climb_warning:
        return native.Next.WAIT
    growing, gains = [], []
    for before, found in paired(earlier, findings):
        if not before or found.is_excused or _is_expected(found, before, is_in_use):
            continue
        # A cache that only gets longer has no more parts than it had.
        has_more = _parts(found) > _parts(before) + 1 or _gathers_rows(before, found, findings)
        if has_more and weight(found) > weight(before):
            size = found.direct_bytes + found.pinned_bytes
            gained = size - before.direct_bytes - before.pinned_bytes
            growing.append((found, max(gained, 0) // max(alarm.passes - then, 1)))
            gains.append(weight(found) - weight(before))
    groups, resident = _groups(alarm, growing, gains, LEAST_CLIMBED_BYTES), None
    if not groups:
        sizes = _unseen(findings)
        for device, gain in (sizes - unseen_then).items():
            if gain >= LEAST_CLIMBED_BYTES and (it := unseen.leak(device, sizes[device], findings)):
                groups.append(replace(it, bytes_per_pass=gain // max(alarm.passes - then, 1)))
    if alarm.outside_pool and outside_then is not None:
        at_first, now = alarm.outside_pool
        explained = max(uncharged_bytes(findings) - uncharged_bytes(earlier), 0)
        unexplained = now - outside_then - explained
        if unexplained >= max(LEAST_CLIMBED_BYTES, explained):
            resident = max((now - at_first) * unexplained // (unexplained + explained), unexplained)
    if not groups and not resident:
        return native.Next.WAIT
    _last_climb_warning = native.birth_count()
    return _warn(alarm, groups, resident)


def _unseen(findings: list[native.Finding]) -> Counter[str]:
    devices = {"cpu"} | {it.device for it in findings if it.device.startswith("cuda:")}
    return unseen_bytes({it: native.stats(it)["live_bytes"] for it in devices}, findings)


def _gathers_rows(
    before: native.Finding, found: native.Finding, findings: list[native.Finding]
) -> bool:
    """Whether it is `x = cat([x, rows])`. A KV cache has more dimensions, or comes in pairs."""
    shape, name = found.shape, re.findall(r"[^\W\d]\w*", found.holder or "")[-1:]
    if not (name and found.born and 0 < len(shape) < 3 and shape[1:] == before.shape[1:]):
        return False
    # A batch may also be larger than the one before, but it is not made of that one.
    extends_itself = re.search(rf"(cat|catenate|stack)\(.*\b{name[0]}\b", found.born.source)
    return bool(extends_itself) and sum(it.count for it in findings if it.shape == shape) == 1


def _parts(found: native.Finding) -> int:
    return found.count + found.pinned_count + found.graph_nodes


def _groups(
    alarm: native.Alarm, growing: list[tuple[native.Finding, int]], sizes: list[int], least: int
) -> list[Group]:
    """The growing groups on each device where their `sizes` come to `least`."""
    by_device = Counter[str]()
    for (found, _), size in zip(growing, sizes, strict=True):
        by_device[found.device] += size
    may_free_graphs = alarm.sign == native.Sign.SURVIVORS and not alarm.frees_graphs
    return [
        replace(
            Group.of(found, "leak"),
            bytes_per_pass=rate,
            remedy=remedy(found, may_free_graphs=may_free_graphs, swells=_parts(found) == 1),
        )
        for found, rate in growing
        if by_device[found.device] >= least
    ]


def _warn(alarm: native.Alarm, groups: list[Group], resident: int | None = None) -> native.Next:
    arena = "the arena" if alarm.name is None else f"the arena {alarm.name!r}"
    title = f"memory grows with each pass of {arena} at {alarm.arena}."
    report = replace(Report.of(title, groups), _outcome="grew", _resident_growth=resident)
    born = report.groups[0].born if groups else None
    warn_at(LeakWarning(report), born or alarm.arena)
    return native.Next.STOP
