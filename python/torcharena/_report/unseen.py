"""Growth that no tensor object leads to: in bare storages, say, or outside the pool."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from .. import _native as native
from .._lines import Line
from .judge import Case, is_bounded
from .model import Group, unseen_bytes
from .peak import Profile, on, total
from .thresholds import LEAK_BYTES, LEAK_PASSES, MIB, NOISE
from .tracks import Span
from .weights import uncharged_bytes

HOLDER = "<a storage, a sparse tensor, a grad_fn or native code>"
REMEDY = "No dense tensor leads to these bytes. Drop what holds them when you are done with it."


class Sample(NamedTuple):
    """One census, and what it left unexplained."""

    time: int
    findings: list[native.Finding]
    # By device: the bytes that arenas count, and the part of them that the findings do not have.
    live: Counter[str]
    sizes: Counter[str]
    # Resident bytes, where the system tells them.
    outside_pool: int | None

    @classmethod
    def of(
        cls, time: int, findings: list[native.Finding], live: Mapping[str, int], outside: int | None
    ) -> Self:
        return cls(time, findings, Counter(live), unseen_bytes(live, findings), outside)


def leak(device: str, sample: Sample) -> Group | None:
    """`None` if the bytes may be in tensors that cannot be measured, and are allowed to pile up."""
    suspects = [
        it for it in sample.findings if it.device == device and it.unmeasured >= LEAK_PASSES
    ]
    if any(it.is_kept or it.was_reported or it.is_state or is_bounded(it) for it in suspects):
        return None
    only = suspects[0] if len(suspects) == 1 else None
    return Group(
        kind="leak",
        born=only.born if only else None,
        holder=Group.of(only).holder if only else HOLDER,
        count=only.count if only else 1,
        direct_bytes=sample.sizes[device],
        remedy=REMEDY,
        device=device,
    )


def leaks(
    samples: list[Sample], groups: list[Group], profile: Profile | None, case: Case
) -> Iterator[Group]:
    """What kept growing over a whole run, beyond the `groups`. The last sample is of its end."""
    *before, last = samples
    # The bytes may have gone with the variables of `main()`.
    has_just_returned = before and before[-1].time == last.time
    for device in {device for sample in samples for device in sample.sizes}:
        if _kept_growing(device, samples, case, is_alive=True):
            most = last
        elif has_just_returned and _kept_growing(device, before, case, is_alive=False):
            most = before[-1]
            # Then the census had only missed them.
            if most.live[device] - last.live[device] < most.sizes[device] / 2:
                continue
        else:
            continue
        # A leak of graphs also holds saved tensors that a census cannot read.
        known = sum(
            it.total_bytes
            for it in groups
            if it.kind == "leak" and (it.device, it.members) == (device, "tensors")
        )
        if most.sizes[device] > known and (group := leak(device, most)):
            yield _with_origin(group, most, profile) if profile and not group.born else group


def _kept_growing(device: str, samples: Sequence[Sample], case: Case, is_alive: bool) -> bool:
    # A census in the middle of a step finds more, so only what never went again counts.
    floors = list(itertools.accumulate((it.sizes[device] for it in reversed(samples)), min))[::-1]
    rises = [n for n in range(1, len(floors)) if floors[n] > (1 + NOISE) * floors[n - 1] + MIB]
    if len(rises) < LEAK_PASSES - 1 or floors[-1] - floors[0] < LEAK_BYTES:
        return False
    span = Span(samples[rises[0] - 1].time, samples[rises[-1]].time)
    return case.has_lasted(span, is_alive)


def _with_origin(group: Group, sample: Sample, profile: Profile) -> Group:
    """Adds the line with the most bytes that the census did not find, and a rough count."""
    device, size, left = group.device, group.direct_bytes, Counter[Line | None]()
    for timeline in (it for it in profile.timelines if it.device == device):
        moments = [it for it in zip(*timeline.tracks.values(), strict=True) if sum(it) >= size]
        left.update(dict(zip(timeline.tracks, moments[-1], strict=True)) if moments else {})
    for found in (it for it in sample.findings if it.device == device):
        left[found.pinned_born or found.born] -= found.charged_bytes
    line = max(+left, key=left.__getitem__, default=None)
    rows = [row for row in on(device, profile.peak) if row.born == line]
    count = round(size * sum(row.count for row in rows) / max(total(rows), 1))
    return replace(group, born=line, count=max(count, 1))


def resident_growth(samples: Sequence[Sample]) -> int | None:
    """How far memory outside tensors climbed, unless in a few jumps or only early on."""
    series = [
        (sample.time, sample.outside_pool - uncharged_bytes(sample.findings))
        for sample in samples
        if sample.outside_pool is not None
    ]
    if not series:
        return None
    highs = list(itertools.accumulate((size for _, size in series), max))
    rises = sorted(b - a for a, b in itertools.pairwise(highs) if b - a >= MIB)
    halfway = (series[0][0] + series[-1][0]) / 2
    early = max(high for (time, _), high in zip(series, highs, strict=True) if time <= halfway)
    late = highs[-1] - early
    is_steady = len(rises) >= LEAK_PASSES and sum(rises[:-2]) >= LEAK_BYTES
    return highs[-1] - highs[0] if is_steady and late >= max(sum(rises[:-2]) / 3, MIB) else None
