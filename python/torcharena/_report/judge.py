"""Says what is a leak: for the watch, `leak_check` and `run` alike.

A group is a leak if it *grew again and again*, is *still growing*, and *nothing will end that*.
Each of the three has its function here. No rule reads a name that the user chose, or source text.
"""

import enum
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .. import _native as native
from . import thresholds
from .thresholds import LEAK_BYTES, LEAK_PASSES, MANY_BIRTH_TIMES, NOISE
from .tracks import Sighting, Span, Track
from .weights import is_mostly_graph, parts, weight

_LBFGS_KEYS = {repr(key) for key in ("old_dirs", "old_stps", "ro", "al")}


class Verdict(enum.Enum):
    LEAK = enum.auto()
    # It is growing, towards a size that its container or its kind sets.
    FILLING = enum.auto()
    # It would be a leak, but another look may show that it only fills empty slots.
    UNSURE = enum.auto()
    STEADY = enum.auto()


class Case(NamedTuple):
    """What is known beside the groups themselves."""

    # The time that was watched. Where that is the program's whole run, brief growth is no leak.
    watched: Span
    is_whole_run: bool = False
    # The least that a group must have gained, where only its size shows that it grew.
    least_gain: int = LEAK_BYTES
    module_calls: Sequence[Span] = ()
    first_model_use: int | None = None
    # A `DataLoader`'s worker has the user's data set only in torch's variables.
    is_worker: bool = False

    def has_lasted(self, growth: Span, is_alive: bool) -> bool:
        """Whether it took enough of the run, and did not stop long before the end."""
        share = thresholds.SHARE_IF_ALIVE if is_alive else thresholds.SHARE_IF_GONE
        is_recent = self.watched.stop - growth.stop <= thresholds.LONGEST_PAUSE * growth.length
        return is_recent and growth.length >= share * self.watched.length * self.is_whole_run


def verdicts(tracks: Sequence[Track], case: Case) -> Iterator[tuple[Track, Verdict]]:
    lengthening = Counter[tuple[int, ...]]()
    for track in filter(_when_shorter, tracks):
        lengthening[tuple(track.found.shape)] += track.found.count
    for track in tracks:
        growth = _growth_of(track, case.least_gain)
        is_growing = growth.length > 0 and _is_still_growing(track, growth, case)
        if not is_growing or _is_meant(track, growth, case):
            yield track, Verdict.STEADY
        elif _has_an_end(track) or _is_kv_cache(track, lengthening[tuple(track.found.shape)]):
            yield track, Verdict.FILLING
        elif len(track.sightings) == 1 and track.found.filled < track.found.slots:
            yield track, Verdict.UNSURE
        else:
            yield track, Verdict.LEAK


def is_leak_at_the_end(found: native.Finding) -> bool:
    """For `leak_check`, whose block has said that nothing should outlive it."""
    holder = found.holder
    # Tracing leaves fake tensors in torch's caches. They have no memory, but may know their value.
    is_tracing = (holder and _is_constant_in_torch(holder)) or (
        found.is_fake and not found.charged_bytes
    )
    # `gc.collect()` does nothing while another thread collects.
    is_garbage = holder and holder.root == native.Root.GARBAGE
    return not (found.is_state or is_tracing or is_garbage)


def is_bounded(found: native.Finding) -> bool:
    """LBFGS keeps its history in plain lists, which it trims to its `history_size`."""
    match found.holder.steps if found.holder and found.is_state else []:
        case [*_, (_, key), (_, index)] if key in _LBFGS_KEYS and index.isdigit():
            return True
    return found.is_bounded


def _growth_of(track: Track, least_gain: int) -> Span:
    """When it grew again and again: by its members' births, or else by its size."""
    found, rises, steps = track.found, [track.sightings[0]], 0.0
    least = LEAK_PASSES if weight(found) >= least_gain else MANY_BIRTH_TIMES
    births = Span(found.first_birth, found.last_birth) if found.birth_times >= least else Span(0, 0)
    for previous, sighting in itertools.pairwise(track.sightings):
        size, highest = weight(sighting.found), weight(rises[-1].found)
        then, now = previous.found, sighting.found
        is_replaced = now.first_birth > then.last_birth
        if size < highest / 2 or (is_replaced and now.count < then.count):
            rises, steps = [sighting], 0
        elif size > (1 + NOISE) * highest:
            if is_replaced and now.count > then.count:
                # It may be a list that was emptied unseen, and is a little fuller by chance.
                steps += sighting.steps / 2
            else:
                has_untimed_parts = not is_replaced and now.birth_times < least
                steps += max(sighting.steps, (parts(now) - parts(then)) * has_untimed_parts)
            rises.append(sighting)
    has_risen = steps >= LEAK_PASSES and weight(found) - weight(rises[0].found) >= least_gain
    by_size = Span(rises[0].time, rises[-1].time) if has_risen else Span(0, 0)
    return max(births, by_size, key=lambda span: span.length)


def _is_still_growing(track: Track, growth: Span, case: Case) -> bool:
    found, holder = track.found, track.named.holder
    if not track.is_alive:
        # What had no holder was garbage, a graph that went was freed by backward, and what only a
        # library's variables held was that call's own work.
        was_freed = not track.was_seen_to_the_end and is_mostly_graph(found)
        running = (it.found.holder for it in track.sightings if not it.goes_with)
        is_users = any(it and it.is_users for it in running)
        if was_freed or not holder or not (is_users or case.is_worker):
            return False
    first = next(it for it in track.sightings if not _is_passing_through(it.found, found))
    began = min(first.time, first.found.first_birth or case.watched.stop)
    # Otherwise it has been emptied before, or has overwritten its first members.
    is_unbroken = growth.start - began <= growth.length / 2 or not case.is_whole_run
    return (
        is_unbroken
        and case.has_lasted(growth, track.is_alive)
        and not _has_levelled_off(track, growth)
    )


def _is_meant(track: Track, growth: Span, case: Case) -> bool:
    """It was kept, it is one forward pass, or it is a model or a data set that is being made."""
    found = track.named
    is_in_one_call = any(growth.overlap(call) >= growth.length / 2 for call in case.module_calls)
    is_in_use = _rises_in_use(track) >= LEAK_PASSES - 1 and weight(found) >= case.least_gain
    is_being_built = found.is_state and not is_in_use
    is_being_made = is_being_built or _was_whole_before_use(track, growth, case.first_model_use)
    return found.is_kept or found.is_one_forward or is_in_one_call or is_being_made


def _was_whole_before_use(track: Track, growth: Span, first_use: int | None) -> bool:
    if first_use is None or first_use <= growth.start:
        return False
    if track.found.birth_times:
        return track.found.last_birth <= first_use
    then = next((it.found for it in track.sightings if it.time > first_use), track.found)
    earlier = sum(it.time <= first_use for it in track.sightings)
    return earlier > 1 and weight(then) >= (1 - NOISE) * weight(track.found)


def _has_an_end(track: Track) -> bool:
    """Its container has a bound, or it has only taken more of the slots that were there."""
    now = track.named

    def is_filling(then: native.Finding) -> bool:
        # Other tensors may be standing in the slots that it has not taken.
        before, after = min(then.filled, then.count), min(now.filled, now.count)
        if not 0 < before < after or then.slots != now.slots:
            return False
        return weight(now) / after <= thresholds.SLOT_GROWTH * weight(then) / before

    earlier = [it.found for it in track.sightings]
    # A slot may also be added a moment before its entry.
    gains_slots = any(0 < it.slots < now.slots and weight(it) > weight(now) / 4 for it in earlier)
    return is_bounded(now) or (not gains_slots and any(map(is_filling, earlier)))


def _is_kv_cache(track: Track, alike: int) -> bool:
    """A sequence lengthens along an inner dimension, in pairs unless one tensor has them all, or
    else in every layer at once. Samples pile up along the first, in a tensor or two."""
    if (before := _when_shorter(track)) is None:
        return False
    shape = track.found.shape
    return alike >= LEAK_PASSES or (before.shape[0] == shape[0] and (alike > 1 or len(shape) > 3))


def _when_shorter(track: Track) -> native.Finding | None:
    """The group when it had as many tensors as now, and they were smaller."""
    now = track.found
    earlier = (it.found for it in track.sightings if it.found.count == now.count)
    shorter = (it for it in earlier if len(it.shape) == len(now.shape) > 1 and it.shape < now.shape)
    return next(shorter, None)


def _is_passing_through(then: native.Finding, now: native.Finding) -> bool:
    """Whether `then` was only a step's own values, from the line that later made a pile."""
    is_other = then.count == 1 or not then.holder or then.pattern != now.pattern
    return is_other and weight(then) < weight(now) / MANY_BIRTH_TIMES


def _has_levelled_off(track: Track, growth: Span) -> bool:
    """Whether it was as large a while ago, though it has had new members since."""
    now, size = track.found, weight(track.found)
    latest = min(track.sightings[-1].time, now.last_birth) - growth.length // 10

    def was_as_large(then: native.Finding) -> bool:
        is_as_many = then.count >= now.count >= MANY_BIRTH_TIMES
        share = thresholds.FULL_BUFFER if is_as_many else 1 - NOISE
        return weight(then) >= share * size and then.count >= now.count / 2

    return size > 0 and any(was_as_large(it.found) for it in track.sightings if it.time < latest)


def _rises_in_use(track: Track) -> int:
    """How often it grew while a model was being called."""

    def steps(then: Sighting, now: Sighting) -> int:
        return now.steps * (now.follows_a_module_call and weight(now.found) > weight(then.found))

    return sum(itertools.starmap(steps, itertools.pairwise(track.sightings)))


def _is_constant_in_torch(holder: native.Holder) -> bool:
    """The root is one of torch's private modules, or `torch` with a private name after it."""
    package, *names = [*holder.name.split("."), *(name for _, name in holder.steps)]
    is_constant = holder.steps[-1:] == [(native.Access.ATTRIBUTE, "constant")]
    return is_constant and package == "torch" and names[0].startswith("_")
