"""Growth in bytes that arenas count and no tensor object leads to, such as bare storages."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from .._lines import Line
from .._loader.extension import native
from .growth import LEAK_BYTES, LEAK_STEPS, MIB, is_bounded
from .model import Group
from .peak import Profile, on, total
from .trends import LONGEST_PAUSE, SHARE_IF_ALIVE, SHARE_IF_GONE

HOLDER = "<a storage, a sparse tensor, a grad_fn or native code>"
REMEDY = "No dense tensor leads to these bytes. Drop what holds them when you are done with it."


class Sample(NamedTuple):
    """One census, and what it left unexplained on each device."""

    time: int
    sizes: Counter[str]
    findings: Sequence[native.Finding]


def leak(device: str, size: int, findings: Sequence[native.Finding]) -> Group | None:
    """`None` if the bytes may be in tensors that cannot be measured, and are allowed to pile up."""
    suspects = [it for it in findings if it.device == device and it.unmeasured >= LEAK_STEPS]
    if any(it.is_excused or it.is_state or is_bounded(it) for it in suspects):
        return None
    only = suspects[0] if len(suspects) == 1 else None
    return Group(
        kind="leak",
        born=only.born if only else None,
        holder=only.holder if only else HOLDER,
        count=only.count if only else 1,
        direct_bytes=size,
        pinned_count=0,
        pinned_bytes=0,
        pinned_by=None,
        pinned_born=None,
        bytes_per_pass=None,
        stack=(),
        remedy=REMEDY,
        device=device,
        graph_nodes=0,
    )


def last_of_growth(device: str, samples: Sequence[Sample]) -> Sample | None:
    """The sample that has the most, if the bytes kept growing. The last one is of the end."""
    end = samples[-1].time
    if _kept_growing(device, samples, SHARE_IF_ALIVE):
        return samples[-1]
    # They may have gone with the variables of `main()`.
    before = samples[:-1]
    if before and before[-1].time == end and _kept_growing(device, before, SHARE_IF_GONE):
        return before[-1]
    return None


def _kept_growing(device: str, samples: Sequence[Sample], share: float) -> bool:
    # A census in the middle of a step finds more, so only what never went again counts.
    floors = list(itertools.accumulate((it.sizes[device] for it in reversed(samples)), min))[::-1]
    rises = [n for n in range(1, len(floors)) if floors[n] > 1.02 * floors[n - 1] + MIB]
    if len(rises) < LEAK_STEPS - 1 or floors[-1] - floors[0] < LEAK_BYTES:
        return False
    start, stop, end = samples[rises[0] - 1].time, samples[rises[-1]].time, samples[-1].time
    return stop - start >= share * end and end - stop <= LONGEST_PAUSE * (stop - start)


def origin(device: str, sample: Sample, profile: Profile) -> tuple[Line | None, int]:
    """The line with the most bytes that the census did not find, and about how many storages."""
    size, left = sample.sizes[device], Counter[Line | None]()
    for timeline in (it for it in profile.timelines if it.device == device):
        moments = [it for it in zip(*timeline.tracks.values(), strict=True) if sum(it) >= size]
        left.update(dict(zip(timeline.tracks, moments[-1], strict=True)) if moments else {})
    for found in (it for it in sample.findings if it.device == device):
        left[found.pinned_born or found.born] -= found.charged_bytes
    line = max(+left, key=left.__getitem__, default=None)
    rows = [row for row in on(device, profile.peak) if row.born == line]
    return line, max(round(size * sum(row.count for row in rows) / max(total(rows), 1)), 1)
