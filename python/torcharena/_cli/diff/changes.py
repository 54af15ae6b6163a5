"""Splits the difference between two reports into changes, with each byte in exactly one."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import product
from posixpath import basename
from typing import NamedTuple, TypeVar

from .matching import alike, match_lines, pair_off
from .reading import Group, Place, Row, Saved

_Key = TypeVar("_Key", bound=Hashable)


class Change(NamedTuple):
    old: int
    new: int
    label: str

    @property
    def growth(self) -> int:
        return self.new - self.old


class _Held(NamedTuple):
    """What tells groups apart from one run to the next, where indexes and keys differ."""

    born: Place | None
    holder: str | None


class Comparison:
    def __init__(self, old: Saved, new: Saved) -> None:
        self._old, self._new = old, new
        self._moved = match_lines(old.places, new.places)
        self._origins = {after: before for before, after in self._moved.items()}
        self._names = _short_names(old.places) | _short_names(new.places)

    def roles(self, device: str) -> list[Change]:
        return _changes(*self._peaks(device, lambda row: row.role), str)

    def modules(self, device: str) -> list[Change]:
        return _changes(*self._peaks(device, lambda row: row.module or "(no module)"), str)

    def lines(self, device: str) -> list[Change]:
        before, after = self._peaks(device, lambda row: row.born)
        moved = Counter({self._now(place): size for place, size in before.items()})
        return _changes(moved, after, self._label)

    def groups(self, device: str, *, are_leaks: bool) -> list[Change]:
        """Each label opens with whether the group is new, gone, or in both reports."""
        before, after = (
            _by_holder(it for it in saved.groups if (it.device, it.is_leak) == (device, are_leaks))
            for saved in (self._old, self._new)
        )
        pairs = self._match_groups(before, after)
        changes = [self._group(before[old], after[new], new) for old, new in pairs.items()]
        for old in before.keys() - pairs.keys():
            changes.append(self._group(before[old], [], _Held(self._now(old.born), old.holder)))
        changes += [self._group([], after[new], new) for new in after.keys() - pairs.values()]
        return changes

    def _peaks(
        self, device: str, key: Callable[[Row], _Key]
    ) -> tuple[Counter[_Key], Counter[_Key]]:
        sizes = Counter[_Key](), Counter[_Key]()
        for saved, counter in zip((self._old, self._new), sizes, strict=True):
            for row in saved.rows or ():
                if row.device == device:
                    counter[key(row)] += row.bytes
        return sizes

    def _now(self, place: Place | None) -> Place | None:
        return place and self._moved.get(place, place._replace(is_gone=True))

    def _match_groups(self, old: Iterable[_Held], new: Iterable[_Held]) -> dict[_Held, _Held]:
        """By line and holder, or else by either: an edit may have changed the other."""
        moved = {_Held(self._now(held.born), held.holder): held for held in old}
        keys: list[Callable[[_Held], Hashable]] = [tuple, lambda it: it.born, lambda it: it.holder]
        pairs = pair_off(
            pair for key in keys for both in alike(moved, new, key) for pair in product(*both)
        )
        return {moved[before]: after for before, after in pairs.items()}

    def _group(self, old: list[Group], new: list[Group], held: _Held) -> Change:
        before, after = sum(it.bytes for it in old), sum(it.bytes for it in new)
        state = "grew" if after > before else "shrank" if after < before else "same"
        state = "new" if not old else "gone" if not new else state
        bound = " (lower bound)" if any(it.is_lower_bound for it in old + new) else ""
        line = f"  {self._label(held.born)}" if held.born else ""
        return Change(before, after, f"{state:<6}  {held.holder or 'native code'}{bound}{line}")

    def _label(self, place: Place | None) -> str:
        if place is None:
            return "(unknown line)"
        name, origin = self._name(place), self._origins.get(place, place)
        if place.is_gone:
            name = f"(was {name})"
        elif (origin.number, basename(origin.file)) != (place.number, basename(place.file)):
            name += f" (was {self._name(origin)})"
        return f"{name}  {place.source}".rstrip()

    def _name(self, place: Place) -> str:
        return f"{self._names[place.file]}:{place.number}"


def _changes(old: Counter[_Key], new: Counter[_Key], label: Callable[[_Key], str]) -> list[Change]:
    return [Change(old[key], new[key], label(key)) for key in old.keys() | new.keys()]


def _by_holder(groups: Iterable[Group]) -> dict[_Held, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        holder = group.holder and re.sub(r"\[[^][]*\]", "[*]", group.holder)
        found[_Held(group.born, holder)].append(group)
    return found


def _short_names(places: Iterable[Place]) -> dict[str, str]:
    """For each file, as much of the end of its path as tells it from the others."""
    files = {place.file for place in places}
    ends = {
        file: ["/".join(file.split("/")[start:]) for start in range(file.count("/"), -1, -1)]
        for file in files
    }
    uses = Counter(end for file in files for end in ends[file])
    return {file: next((end for end in ends[file] if uses[end] == 1), file) for file in files}
