"""The lives of a device's large blocks. Time is counted in allocations."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from ..._lines import Line
from ..thresholds import OPERANDS


class Life(NamedTuple):
    line: Line | None
    library_line: Line | None
    module: str | None
    role: str
    bytes: float
    born: float
    # Infinite if it is still alive.
    died: float
    is_born_in_backward: bool
    has_died_in_backward: bool
    has_seen_backward: bool
    was_in_a_backward_graph: bool
    is_loaded: bool
    is_float32: bool
    is_one_sample: bool

    def scaled(self, factor: float) -> Self:
        return self._replace(bytes=self.bytes * factor)


def _changes(lives: Iterable[Life]) -> list[float]:
    """Each birth as negative bytes. What died at some time outlived the block born then."""
    ends = [end for it in lives for end in ((it.born, -it.bytes), (it.died, it.bytes))]
    return [change for _, change in sorted(ends)]


def peak_of(lives: Iterable[Life]) -> int:
    return round(-min(itertools.accumulate(_changes(lives)), default=0))


def total(lives: Iterable[Life]) -> float:
    return sum(life.bytes for life in lives)


def main_line(lives: Iterable[Life]) -> Line | None:
    """The line that made the most of their bytes."""
    sizes = Counter[Line | None]()
    for life in lives:
        sizes[life.line] += round(life.bytes)
    return max(filter(None, sizes), key=sizes.__getitem__, default=None)


@dataclass(frozen=True)
class Trace:
    device: str
    # By birth.
    lives: Sequence[Life]
    # The program ran out of memory or was killed, so it might have gone on to a backward pass.
    is_cut_short: bool
    expects_backward: bool

    @classmethod
    def of(cls, facts: Mapping[str, Any], is_cut_short: bool) -> Self:
        lives = [
            Life._make((*facts["sources"][source], size, born, died or math.inf, *traits))
            for source, size, born, died, traits in facts["lives"]
        ]
        lives.sort(key=lambda life: life.born)
        is_cut_short = is_cut_short or facts["ends_in_refusal"]
        return cls(facts["device"], lives, is_cut_short, facts["expects_backward"])

    @cached_property
    def peak(self) -> int:
        return peak_of(self.lives)

    @cached_property
    def births(self) -> list[float]:
        return [life.born for life in self.lives]

    @cached_property
    def last_operands(self) -> list[float]:
        """The births of the youngest few blocks that are still alive."""
        return [life.born for life in self.lives if life.died == math.inf][-OPERANDS:]

    def of_role(self, role: str) -> list[Life]:
        return [life for life in self.lives if life.role == role]

    def saving(self, old: Iterable[Life], new: Iterable[Life]) -> int:
        """How far the peak would fall, with `new` in the place of `old`."""
        gone = {life.born for life in old}
        return self.peak - peak_of([*(it for it in self.lives if it.born not in gone), *new])

    def unsaved(self, life: Life) -> Life:
        """Its life if autograd had not saved it: about as long as the next operator takes."""
        later = self.births[bisect.bisect(self.births, life.born) :][:1]
        return life._replace(died=min([life.died, *later]))

    def is_for_backward(self, life: Life) -> bool:
        is_pending = self.is_cut_short and self.expects_backward and life.died == math.inf
        return life.was_in_a_backward_graph or life.has_died_in_backward or is_pending

    @cached_property
    def saved(self) -> list[Life]:
        """What forward passes made and saved. That leaves out inputs, which precede modules."""
        lives = [it for it in self.of_role("activation") if not it.is_born_in_backward]
        following = [*(life.module for life in lives[1:]), None]
        return [it for it, module in zip(lives, following, strict=False) if it.module or not module]

    def operator_bytes(self) -> int:
        """At most what one operator needs at once: the largest few blocks that were alive."""
        alive: list[float] = []
        most = 0.0
        for change in _changes(self.lives):
            if change < 0:
                bisect.insort(alive, -change)
                most = max(most, sum(alive[-OPERANDS:]))
            else:
                del alive[bisect.bisect_left(alive, change)]
        return round(most)
