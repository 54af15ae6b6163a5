"""Decides what kept growing in a program that `torcharena run` watches."""

import gc
from collections.abc import Iterable
from typing import Any

from .._callbacks.leaks import census_listeners
from .._loader.extension import native
from .._report.model import Group, Profile, Suppressions
from .._report.report import Report

# A group kept growing if it gained members this many times, over this share of all births.
FEWEST_BIRTH_TIMES = 8
SHARE_IF_ALIVE = 0.1
# One step's activations also pile up and then go, so what is gone at the end must have taken long.
SHARE_IF_GONE = 0.4


class Verdict:
    """Takes censuses as the program runs, since what `main()` leaks is gone once it returns."""

    def __init__(self, block: native.Arena, suppress: Iterable[str]) -> None:
        self._block = block
        self._suppressions = Suppressions(suppress)
        self._earlier: dict[object, native.Finding] = {}

    def start(self) -> None:
        census_listeners.append(self.look)

    def stop(self) -> None:
        census_listeners.remove(self.look)

    def look(self, namespace: dict[str, Any] | None = None) -> None:
        """Takes a census. Any thread may call it."""
        for found in self._block._census(namespace):
            known = self._earlier.get(found.born)
            # Without a holder it may be garbage that the collector has yet to find.
            if found.holder and (not known or found.span > known.span):
                self._earlier[found.born] = found

    def report(
        self,
        title: str,
        namespace: dict[str, Any] | None,
        history: native.History | None = None,
        profile: Profile | None = None,
        *,
        is_final: bool = True,
    ) -> Report:
        """The verdict so far. `namespace` has the program's globals."""
        if is_final:
            gc.collect()
        births, earlier, groups = native.birth_count(), dict(self._earlier), []
        for found in self._block._census(namespace):
            if _kept_growing(found, births * SHARE_IF_ALIVE):
                earlier.pop(found.born, None)
                groups.append(Group.of(found, "leak"))
            else:
                groups.append(Group.of(found, "state" if found.is_state else "live"))
        for found in earlier.values():
            if _kept_growing(found, births * SHARE_IF_GONE):
                groups.append(Group.of(found, "leak"))
        return Report.of(title, groups, self._suppressions, history, profile)


def _kept_growing(found: native.Finding, least_span: float) -> bool:
    is_expected = found.is_state or found.is_bounded
    return not is_expected and found.birth_times >= FEWEST_BIRTH_TIMES and found.span >= least_span
