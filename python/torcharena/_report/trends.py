"""Follows each group of a whole program from census to census, and says whether it kept growing.

Time is counted in tensors born, which a slow machine or a pause does not stretch.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from .._lines import Line
from .._loader.extension import native
from .growth import (
    LEAK_BYTES,
    LEAK_STEPS,
    MIB,
    is_bounded,
    is_filling,
    is_mostly_graph,
    weight,
)

# A group that gained members this often is a leak however small it is.
MANY_BIRTH_TIMES = 8
# The share of the run over which it must have grown. A step's activations pile up and go too, so
# what is gone by the end must have taken long.
SHARE_IF_ALIVE = 0.1
SHARE_IF_GONE = 0.4
# Growth has stopped once the program has gone on without it for this share of the time it took.
LONGEST_PAUSE = 2 / 3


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
    follows_a_module_call: bool
    # The function that is returning, if the group may be about to go with its variables.
    goes_with: str | None = None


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

    @property
    def swells(self) -> bool:
        """Whether it grew in size alone."""
        return self.found.count <= 2 * max(it.found.count for it in self.sightings[:2])

    def then(self, sighting: Sighting) -> Self:
        found = sighting.found
        # The newest member of a pile may have had a name for a moment, which is not the pile's.
        has_outgrown = not self.found.holder and found.count > LEAK_STEPS * self.named.count
        return replace(
            self,
            sightings=(*self.sightings, sighting),
            named=found if found.holder or not self.named.holder or has_outgrown else self.named,
            is_alive=True,
        )


@dataclass(frozen=True)
class Trends:
    """Every group so far. Adding a census gives a new value, so a report leaves no trace."""

    tracks: tuple[Track, ...] = ()

    def then(self, sightings: Iterable[Sighting]) -> Self:
        waiting: dict[tuple[str, Line | None], list[Track]] = defaultdict(list)
        for track in sorted(self.tracks, key=lambda it: (not it.is_alive, -weight(it.found))):
            waiting[track.found.device, track.found.born].append(track)
        tracks, rest = [], sorted(sightings, key=lambda it: -weight(it.found))
        for continues in _SIGNS_OF_ONE_GROUP:
            unmatched = []
            for sighting in rest:
                rivals = waiting[sighting.found.device, sighting.found.born]
                index = next((n for n, it in enumerate(rivals) if continues(it, sighting)), None)
                if index is None:
                    unmatched.append(sighting)
                else:
                    tracks.append(rivals.pop(index).then(sighting))
            rest = unmatched
        tracks += [Track((sighting,), sighting.found) for sighting in rest]
        tracks += [replace(it, is_alive=False) for it in itertools.chain(*waiting.values())]
        return replace(self, tracks=tuple(tracks))

    def verdicts(self, end: int, module_calls: Sequence[Span]) -> Iterator[tuple[Track, bool]]:
        """Each track, and whether it is a leak."""
        shapes = Counter[tuple[int, ...]]()
        for track in self.tracks:
            shapes[tuple(track.found.shape)] += track.found.count * _lengthens_inside(track)
        for track in self.tracks:
            # Keys and values come in pairs of one shape, unless one tensor has them all.
            shape = tuple(track.found.shape)
            is_cache = _lengthens_inside(track) and (shapes[shape] > 1 or len(shape) > 3)
            yield track, not is_cache and _kept_growing(track, end, module_calls)


def _has_the_same_path(track: Track, sighting: Sighting) -> bool:
    return _may_continue(track, sighting.found) and track.named.pattern == sighting.found.pattern


def _has_the_same_owner(track: Track, sighting: Sighting) -> bool:
    owner = sighting.found.owner
    return _may_continue(track, sighting.found) and bool(owner) and track.named.owner == owner


def _may_continue(track: Track, found: native.Finding) -> bool:
    # A pile that native code has taken over is not the next object to bear its old name.
    is_left_behind = not track.found.holder and weight(found) < 0.9 * weight(track.found)
    is_alike = bool(found.holder) and track.named.is_state == found.is_state
    return is_alike and not (track.is_alive and is_left_behind)


def _is_still_unnamed(track: Track, sighting: Sighting) -> bool:
    return not track.named.holder and not sighting.found.holder


def _has_lost_or_gained_its_name(track: Track, sighting: Sighting) -> bool:
    is_one_unnamed = not (track.found.holder and sighting.found.holder)
    return track.is_alive and is_one_unnamed and weight(sighting.found) >= 0.9 * weight(track.found)


# The surest first.
_SIGNS_OF_ONE_GROUP = (
    _has_the_same_path,
    _has_the_same_owner,
    _has_lost_or_gained_its_name,
    _is_still_unnamed,
)


def _lengthens_inside(track: Track) -> bool:
    """Whether its tensors grow along an inner dimension, as a sequence does and samples do not."""
    first, last = track.sightings[0].found.shape, track.found.shape
    is_alike = len(first) == len(last) > 1 and first[0] == last[0]
    is_replaced = track.found.first_birth > track.sightings[0].found.last_birth
    return is_alike and first < last and is_replaced


def _kept_growing(track: Track, end: int, module_calls: Sequence[Span]) -> bool:
    named, found = track.named, track.found
    if is_bounded(named) or named.is_one_forward:
        return False
    # What had no holder and then went was garbage. A graph that went was freed by backward.
    was_freed = not track.was_seen_to_the_end and is_mostly_graph(found)
    if not track.is_alive and (was_freed or not named.holder):
        return False
    span = max(_births_of(found), _rises_of(track.sightings), key=lambda it: it.length)
    share = SHARE_IF_ALIVE if track.is_alive else SHARE_IF_GONE
    first = next(it for it in track.sightings if not _is_passing_through(it.found, found))
    began = min(first.time, first.found.first_birth or end)
    return (
        span.length >= max(share * end, 1)
        and end - span.stop <= LONGEST_PAUSE * span.length
        # Otherwise it has been emptied before, or has overwritten its first members.
        and span.start - began <= span.length / 2
        and not _has_levelled_off(track, span)
        and not any(is_filling(it.found, named) for it in track.sightings)
        and not any(span.overlap(call) >= span.length / 2 for call in module_calls)
        and (not named.is_state or _grew_while_in_use(track))
    )


def _is_passing_through(then: native.Finding, now: native.Finding) -> bool:
    """Whether `then` was only a step's own values, from the line that later made a pile."""
    is_other = then.count == 1 or not then.holder or then.pattern != now.pattern
    return is_other and weight(then) < weight(now) / MANY_BIRTH_TIMES


def _births_of(found: native.Finding) -> Span:
    """When its members were born, if that was often enough."""
    least = LEAK_STEPS if weight(found) >= LEAK_BYTES else MANY_BIRTH_TIMES
    return Span(found.first_birth, found.last_birth) if found.birth_times >= least else Span(0, 0)


def _rises_of(sightings: Sequence[Sighting]) -> Span:
    """When its bytes rose, for a group whose members are replaced or changed as it grows."""
    rises = [sightings[0]]
    for previous, sighting in itertools.pairwise(sightings):
        size, highest = weight(sighting.found), weight(rises[-1].found)
        then, now = previous.found, sighting.found
        # Censuses may miss the moments at which a list is emptied.
        was_refilled = now.first_birth > then.last_birth and now.count != then.count
        if size < highest / 2 or was_refilled:
            rises = [sighting]
        elif size > 1.02 * highest:
            rises.append(sighting)
    gain = weight(rises[-1].found) - weight(rises[0].found)
    has_grown = len(rises) > LEAK_STEPS and gain >= LEAK_BYTES
    return Span(rises[0].time, rises[-1].time) if has_grown else Span(0, 0)


def _has_levelled_off(track: Track, span: Span) -> bool:
    """Whether it was as large a while ago, though it has had new members since."""
    now, size = track.found, weight(track.found)
    latest = min(track.sightings[-1].time - span.length // 10, now.last_birth - span.length // 10)

    def was_as_large(then: native.Finding) -> bool:
        is_as_many = then.count >= now.count >= MANY_BIRTH_TIMES
        return weight(then) >= (0.8 if is_as_many else 0.98) * size and then.count >= now.count / 2

    return size > 0 and any(was_as_large(it.found) for it in track.sightings if it.time < latest)


def _grew_while_in_use(track: Track) -> bool:
    """A model that is being built has not been called yet."""
    pairs = itertools.pairwise(track.sightings)
    rises = sum(b.follows_a_module_call and weight(b.found) > weight(a.found) for a, b in pairs)
    return rises >= LEAK_STEPS - 1 and weight(track.found) >= LEAK_BYTES


def steady_growth(samples: Sequence[tuple[int, int]]) -> int | None:
    """How far a series of times and bytes climbed, unless in a few jumps or only early on."""
    if not samples:
        return None
    highs = list(itertools.accumulate((size for _, size in samples), max))
    rises = sorted(b - a for a, b in itertools.pairwise(highs) if b - a >= MIB)
    halfway = (samples[0][0] + samples[-1][0]) / 2
    early = max(high for (time, _), high in zip(samples, highs, strict=True) if time <= halfway)
    late = highs[-1] - early
    is_steady = len(rises) >= LEAK_STEPS and sum(rises[:-2]) >= LEAK_BYTES
    return highs[-1] - highs[0] if is_steady and late >= max(sum(rises[:-2]) / 3, MIB) else None
