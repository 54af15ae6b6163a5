"""The groups in the report of a whole run: what is alive at its end, and what went just before."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .. import _native as native
from . import judge, unseen
from .judge import Case, Verdict
from .model import Group
from .peak import Profile
from .remedies import remedy
from .thresholds import LEAST_LISTED_BYTES, NOISE
from .tracks import Track
from .weights import weight


def groups(
    tracks: Sequence[Track], samples: list[unseen.Sample], profile: Profile | None, case: Case
) -> tuple[list[Group], Counter[str]]:
    """With the bytes that are in none of them. The last sample is of the end."""
    if not samples:
        return [], Counter()
    seen = list(_seen(tracks, samples, case))
    leaks = list(unseen.leaks(samples, seen, profile, case))
    # A pile of sparse tensors is among both, and only the latter knows its bytes.
    measured = {(it.device, it.born, it.holder) for it in leaks}
    seen = [it for it in seen if (it.device, it.born, it.holder) not in measured]
    return seen + leaks, samples[-1].sizes - Counter({it.device: it.total_bytes for it in leaks})


def _seen(tracks: Sequence[Track], samples: list[unseen.Sample], case: Case) -> Iterator[Group]:
    # What a returning function held may live on elsewhere, and be in another group now. So those
    # that went with it can have no more bytes than have been freed.
    last, freed = samples[-1], Counter[str]()
    for sample in samples:
        freed |= sample.live - last.live if sample.time == last.time else Counter()
    verdicts = judge.verdicts(tracks, case)
    for track, verdict in sorted(verdicts, key=lambda it: it[1] != Verdict.LEAK):
        found, named, sighting = track.found, track.named, track.sightings[-1]
        has_just_gone = not track.is_alive and sighting.goes_with and sighting.time == last.time
        is_large = weight(found) >= LEAST_LISTED_BYTES
        is_listed = is_large or (track.is_alive and found.members == native.Members.TENSORS)
        if verdict == Verdict.LEAK:
            swells = found.count <= 2 * max(early.found.count for early in track.sightings[:2])
            group = Group.of(found, "leak", remedy(named, swells=swells))
        elif is_listed and (track.is_alive or has_just_gone):
            group = Group.of(found, "state" if named.is_state else "live")
            group = replace(group, is_filling=verdict == Verdict.FILLING)
        else:
            continue
        if has_just_gone:
            if found.charged_bytes * (1 - NOISE) > freed[found.device]:
                continue
            freed[found.device] = max(freed[found.device] - found.charged_bytes, 0)
        if not track.is_alive:
            holder = named.holder or f"<a variable of {sighting.goes_with}>"
            is_lower_bound = group.is_lower_bound or not track.was_seen_to_the_end
            group = replace(group, holder=str(holder), is_lower_bound=is_lower_bound)
        yield group
