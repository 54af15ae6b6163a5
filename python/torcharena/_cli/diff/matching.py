"""Finds the old report's lines among the new one's, from what the two recorded and nothing else."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from difflib import SequenceMatcher
from itertools import product, takewhile
from typing import TypeVar

from .reading import Place

_T = TypeVar("_T", bound=Hashable)

# The share of their words that two texts must have in common, to be one line that was edited.
LEAST_LIKENESS = 0.6


def match_lines(old: Iterable[Place], new: Iterable[Place]) -> dict[Place, Place]:
    """Maps old lines to new ones, one to one. A line with no counterpart is left out."""
    old_files, new_files = _by_file(old), _by_file(new)
    matched: dict[Place, Place] = {}
    for old_file, new_file in _match_files(old_files, new_files).items():
        matched |= _match_within(old_files[old_file], new_files[new_file])
    return matched


def pair_off(candidates: Iterable[tuple[_T, _T]]) -> dict[_T, _T]:
    """Takes the pairs in order, unless either half is taken already."""
    pairs: dict[_T, _T] = {}
    taken = set()
    for old, new in candidates:
        if old not in pairs and new not in taken:
            pairs[old] = new
            taken.add(new)
    return pairs


def alike(
    old: Iterable[_T], new: Iterable[_T], key: Callable[[_T], Hashable]
) -> list[tuple[list[_T], list[_T]]]:
    """For each key, the old and the new items that have it. The key `None` matches nothing."""
    sides: dict[Hashable, tuple[list[_T], list[_T]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((old, new)):
        for item in items:
            sides[key(item)][side].append(item)
    return [both for shared, both in sides.items() if shared is not None]


def _by_file(places: Iterable[Place]) -> dict[str, list[Place]]:
    files = defaultdict(list)
    for place in sorted(places):
        files[place.file].append(place)
    return files


def _match_files(old: dict[str, list[Place]], new: dict[str, list[Place]]) -> dict[str, str]:
    """By how their paths end, and then by the lines that they share, which finds a renamed file."""

    def likeness(pair: tuple[str, str]) -> tuple[int, int, int]:
        first, second = (file.casefold().split("/")[::-1] for file in pair)
        ending = list(takewhile(bool, map(str.__eq__, first, second)))
        sources = {it.source for it in old[pair[0]]} & {it.source for it in new[pair[1]]}
        return len(ending), len(sources - {""}), -len(first + second)

    scores = {pair: likeness(pair) for pair in product(old, new)}
    related = (pair for pair, (ending, lines, _) in scores.items() if ending or lines)
    return pair_off(sorted(related, key=scores.__getitem__, reverse=True))


def _match_within(old: list[Place], new: list[Place]) -> dict[Place, Place]:
    # Lines with the same text keep their order, unless only some of them are in both reports.
    sure: dict[Place, Place] = {}
    for before, after in alike(old, new, lambda it: (it.function, it.source)):
        if len(before) == len(after) and before[0].source:
            sure.update(zip(before, after, strict=True))

    candidates, taken = [], set(sure.values())
    for first in (it for it in old if it not in sure):
        # It has probably moved as far as its nearest neighbour has.
        neighbour = min(sure, key=lambda it: abs(it.number - first.number), default=None)
        expected = first.number + (sure[neighbour].number - neighbour.number if neighbour else 0)
        for second in (it for it in new if it not in taken):
            distance = abs(second.number - expected)
            if (likeness := _likeness(first, second, distance)) >= LEAST_LIKENESS:
                candidates.append((-likeness, distance, first, second))
    return sure | pair_off((first, second) for _, _, first, second in sorted(candidates))


def _likeness(old: Place, new: Place, distance: int) -> float:
    if not (old.source and new.source):  # such as code from `-c` or stdin
        return float(old.function == new.function and distance == 0)
    if old.function != new.function:
        return float(old.source == new.source)
    first, second = (re.findall(r"\w+", place.source) for place in (old, new))
    return SequenceMatcher(None, first, second).ratio()
