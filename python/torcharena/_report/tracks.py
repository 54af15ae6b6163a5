"""Follows each group from census to census.

Time is counted in passes or in tensors born, which a slow machine or a pause does not stretch.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from .. import _native as native
from .thresholds import LEAK_PASSES, SAME_PILE
from .weights import weight


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def overlap(self, other: Self) -> int:
        return min(self.stop, other.stop) - max(self.start, other.start)


class Sighting(NamedTuple):
    time: int
    found: native.Finding
    follows_a_module_call: bool = False
    # The function that is returning, if the group may be about to go with its variables.
    goes_with: str | None = None
    # How often memory is known to have risen since the census before.
    steps: int = 1


@dataclass(frozen=True)
class Track:
    """One group over time."""

    sightings: tuple[Sighting, ...]
    # The last finding with a holder. One that is seen as its function returns has none.
    named: native.Finding
    is_alive: bool = True

    @property
    def found(self) -> native.Finding:
        return self.sightings[-1].found

    @property
    def was_seen_to_the_end(self) -> bool:
        """It was last seen as the function that held it returned, so its figures are final."""
        return self.sightings[-1].goes_with is not None

    def then(self, sighting: Sighting) -> Self:
        found = sighting.found
        # The newest member of a pile may have had a name for a moment, which is not the pile's.
        has_outgrown = not self.found.holder and found.count > LEAK_PASSES * self.named.count
        return replace(
            self,
            sightings=(*self.sightings, sighting),
            named=found if found.holder or not self.named.holder or has_outgrown else self.named,
            is_alive=True,
        )


def follow(tracks: Iterable[Track], sightings: Iterable[Sighting]) -> list[Track]:
    """The tracks after one more census. The old ones do not change, so a report leaves no trace."""
    waiting: dict[tuple[object, ...], list[Track]] = defaultdict(list)
    for track in sorted(tracks, key=lambda track: (not track.is_alive, -weight(track.found))):
        waiting[_origin(track.found)].append(track)
    followed, rest = [], sorted(sightings, key=lambda sighting: -weight(sighting.found))
    for continues in _SIGNS_OF_ONE_GROUP:
        unmatched = []
        for sighting in rest:
            rivals = waiting[_origin(sighting.found)]
            index = next((n for n, it in enumerate(rivals) if continues(it, sighting.found)), None)
            if index is None:
                unmatched.append(sighting)
            else:
                followed.append(rivals.pop(index).then(sighting))
        rest = unmatched
    followed += [Track((sighting,), sighting.found) for sighting in rest]
    return followed + [replace(gone, is_alive=False) for gone in itertools.chain(*waiting.values())]


def _origin(found: native.Finding) -> tuple[object, ...]:
    """A pile of arrays is known by its holder, since its main line may change."""
    return found.device, found.born if found.members == native.Members.TENSORS else "a pile"


def _has_the_same_path(track: Track, found: native.Finding) -> bool:
    return _may_continue(track, found) and track.named.pattern == found.pattern


def _has_the_same_owner(track: Track, found: native.Finding) -> bool:
    return _may_continue(track, found) and bool(found.owner) and track.named.owner == found.owner


def _may_continue(track: Track, found: native.Finding) -> bool:
    # A pile that native code has taken over is not the next object to bear its old name.
    is_left_behind = not track.found.holder and weight(found) < SAME_PILE * weight(track.found)
    is_alike = bool(found.holder) and track.named.is_state == found.is_state
    return is_alike and not (track.is_alive and is_left_behind)


def _has_the_same_members(track: Track, found: native.Finding) -> bool:
    then = track.found
    return (
        then.birth_times > 1
        and (then.first_birth, then.last_birth) == (found.first_birth, found.last_birth)
        and _may_continue(track, found)
    )


def _is_still_unnamed(track: Track, found: native.Finding) -> bool:
    return not track.named.holder and not found.holder


def _has_lost_or_gained_its_name(track: Track, found: native.Finding) -> bool:
    is_one_unnamed = not (track.found.holder and found.holder)
    return track.is_alive and is_one_unnamed and weight(found) >= SAME_PILE * weight(track.found)


# The surest first.
_SIGNS_OF_ONE_GROUP = (
    _has_the_same_path,
    _has_the_same_owner,
    _has_the_same_members,
    _has_lost_or_gained_its_name,
    _is_still_unnamed,
)
