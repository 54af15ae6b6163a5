"""Puts what the leak watch's censuses found before the judge, and warns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from .._errors import LeakWarning
from .._loader.extension import native
from .._report import judge, unseen
from .._report.judge import Case, Verdict
from .._report.model import Group
from .._report.remedies import remedy
from .._report.report import Report
from .._report.thresholds import LEAK_PASSES, LEAST_CLIMBED_BYTES, LEAST_SURVIVING_BYTES
from .._report.tracks import Sighting, Span, Track, follow
from .._report.weights import parts, uncharged_bytes, weight
from .warn import warn_at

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
        return _look_at_survivors(alarm, findings, notes, is_in_use)
    return _look_at_climb(alarm, findings, notes, is_in_use)


def _was_a_model_used(findings: list[native.Finding], notes: dict[str, Any]) -> bool:
    """Since the last look at this line."""
    if not any(found.is_state for found in findings):
        return False
    uses = native.listen_for_model_use()
    before, notes["uses"] = notes.get("uses", uses), uses
    return bool(uses > before)


def _look_at_survivors(
    alarm: native.Alarm, findings: list[native.Finding], notes: dict[str, Any], is_in_use: bool
) -> native.Next:
    """Time is counted in passes, and survivors have been added in several since the last look."""
    is_first = "survivors" not in notes
    sightings = (Sighting(alarm.passes, it, is_in_use, steps=LEAK_PASSES - 1) for it in findings)
    tracks = notes["survivors"] = _follow(notes.get("survivors", []), sightings)
    case = Case(Span(0, alarm.passes), least_gain=LEAST_SURVIVING_BYTES // LEAK_PASSES)
    verdicts = list(judge.verdicts(tracks, case))
    growing = [
        (found, _bytes(found) // (found.last_birth - found.first_birth + 1), weight(found))
        for found in (track.found for track, verdict in verdicts if verdict == Verdict.LEAK)
    ]
    if groups := _groups(alarm, growing, LEAST_SURVIVING_BYTES):
        return _warn(alarm, groups)
    is_unsure = is_first or any(verdict == Verdict.UNSURE for _, verdict in verdicts)
    was_unsure, notes["is unsure"] = notes.get("is unsure"), is_unsure
    return native.Next.LOOK_SOON if is_unsure and not was_unsure else native.Next.WAIT


def _look_at_climb(
    alarm: native.Alarm, findings: list[native.Finding], notes: dict[str, Any], is_in_use: bool
) -> native.Next:
    """Time is counted in births, and the process has risen steadily since the last look."""
    global _last_climb_warning
    native.count_a_birth()
    time, now, then = native.birth_count(), _sample(alarm, findings), notes.get("sample")
    sightings = (Sighting(time, it, is_in_use, steps=LEAK_PASSES // 2) for it in findings)
    tracks = notes["climb"] = _follow(notes.get("climb", []), sightings)
    notes["sample"] = now
    if then is None or alarm.measured_since < _last_climb_warning:
        return native.Next.WAIT
    growing, passes = [], max(now.time - then.time, 1)
    verdicts = list(judge.verdicts(tracks, Case(Span(0, time), least_gain=0)))
    for track, verdict in verdicts:
        if verdict == Verdict.LEAK and len(track.sightings) > 1 and not track.found.was_reported:
            before, found = track.sightings[-2].found, track.found
            rate = max(_bytes(found) - _bytes(before), 0) // passes
            growing.append((found, rate, weight(found) - weight(before)))
    groups, resident = _groups(alarm, growing, LEAST_CLIMBED_BYTES), None
    # While something large fills up, so does the heap around it. A later look will tell.
    is_filling = any(
        verdict == Verdict.FILLING and weight(track.found) >= LEAST_SURVIVING_BYTES
        for track, verdict in verdicts
    )
    if alarm.sign == native.Sign.LONG_CLIMB and not is_filling:
        for device, gain in () if groups else (now.sizes - then.sizes).items():
            if gain >= LEAST_CLIMBED_BYTES and (group := unseen.leak(device, now)):
                groups.append(replace(group, bytes_per_pass=gain // passes))
        resident = _resident_growth(alarm, then, now)
    if not groups and not resident:
        return native.Next.WAIT
    _last_climb_warning = native.birth_count()
    return _warn(alarm, groups, resident)


def _follow(tracks: list[Track], sightings: Iterable[Sighting]) -> list[Track]:
    return [track for track in follow(tracks, sightings) if track.is_alive]


def _resident_growth(alarm: native.Alarm, then: unseen.Sample, now: unseen.Sample) -> int | None:
    if not alarm.outside_pool or then.outside_pool is None:
        return None
    first, last = alarm.outside_pool
    explained = max(uncharged_bytes(now.findings) - uncharged_bytes(then.findings), 0)
    unexplained = last - then.outside_pool - explained
    if unexplained < max(LEAST_CLIMBED_BYTES, explained):
        return None
    return max((last - first) * unexplained // (unexplained + explained), unexplained)


def _sample(alarm: native.Alarm, findings: list[native.Finding]) -> unseen.Sample:
    devices = {"cpu"} | {it.device for it in findings if it.device.startswith("cuda:")}
    live = {it: native.stats(it)["live_bytes"] for it in devices}
    return unseen.Sample.of(alarm.passes, findings, live, native.outside_pool())


def _bytes(found: native.Finding) -> int:
    return found.direct_bytes + found.pinned_bytes


def _groups(
    alarm: native.Alarm, growing: list[tuple[native.Finding, int, int]], least: int
) -> list[Group]:
    """Each comes with its rate and its gain. Those count whose device has gained `least`."""
    by_device = Counter[str]()
    for found, _, gain in growing:
        by_device[found.device] += gain
    may_free_graphs = alarm.sign == native.Sign.SURVIVORS and not alarm.frees_graphs
    groups = []
    for found, rate, _ in growing:
        if by_device[found.device] >= least:
            advice = remedy(found, may_free_graphs=may_free_graphs, swells=parts(found) == 1)
            groups.append(replace(Group.of(found, "leak", advice), bytes_per_pass=rate))
    return groups


def _warn(alarm: native.Alarm, groups: list[Group], resident: int | None = None) -> native.Next:
    arena = "the arena" if alarm.name is None else f"the arena {alarm.name!r}"
    title = f"memory grows with each pass of {arena} at {alarm.arena}."
    report = replace(Report.of(title, groups), _outcome="grew", _resident_growth=resident)
    born = report.groups[0].born if groups else None
    warn_at(LeakWarning(report), born or alarm.arena)
    return native.Next.STOP
