"""Takes censuses of a process that `torcharena run` watches, and has the judge read them."""

import contextlib
import gc
import inspect
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.data._utils.worker import _worker_loop

from ..._api import arena
from ..._callbacks import calls
from ..._loader.extension import native
from ..._report import unseen, whole_run
from ..._report.judge import Case
from ..._report.peak import Profile
from ..._report.report import Report
from ..._report.suppressions import Suppressions
from ..._report.thresholds import (
    FIRST_BIRTHS,
    LEAK_BYTES,
    LEAK_PASSES,
    MIB,
    NOISE,
    SPACING,
    WIDE_SPACING,
)
from ..._report.tracks import Sighting, Span, Track, follow
from ..._report.weights import weight
from ..allowance import Allowance

LONGEST_WAIT = 30


class Looks:
    """They are taken as the program runs, since what `main()` leaks is gone once it returns.

    A census counts references, and so makes a forked child copy the pages that it shares. Such a
    child is looked at only once it has grown much, and never as a whole.
    """

    def __init__(
        self, block: arena, suppress: Iterable[str], is_forked: bool, after: Callable[[], None]
    ) -> None:
        self._block, self._is_forked, self._after = block, is_forked, after
        self._suppressions, self._allowance = Suppressions(suppress), Allowance()
        self._is_worker = False
        self._tracks: list[Track] = []
        self._samples: list[unseen.Sample] = []
        self._module_calls: dict[int, Span] = {}
        self._lock, self._looking_thread = threading.Lock(), 0
        self._process, self._start = os.getpid(), native.birth_count()
        self._first_size, self._last_growth = self._size(), 0
        self._last_look, self._model_uses = self._start, native.listen_for_model_use()
        native.schedule_census(self._start + FIRST_BIRTHS * (not is_forked))
        with contextlib.suppress(ImportError):  # the program has put its own `sys.exit` there
            native.before_exit(calls.return_early)

    def look_if_affordable(self) -> None:
        """For when the extension has counted enough births or bytes."""
        age, last_age = native.birth_count() - self._start, self._last_look - self._start
        if self._is_forked:
            self._schedule()
            self.look_if_grown()
        elif not self._allowance.is_spent or age >= WIDE_SPACING * last_age:
            self._look()

    def look_if_grown(self) -> None:
        if self._has_grown(WIDE_SPACING if self._allowance.is_spent else SPACING):
            self._look()

    def report_so_far(self) -> Report:
        """From the last census, so each leak may be larger by now."""
        report = self._report(self._tracks, self._samples)
        groups = [
            replace(it, is_lower_bound=True) if it.kind == "leak" else it for it in report.groups
        ]
        return replace(report, groups=tuple(groups))

    def fresh_report(self, namespace: dict[str, Any]) -> Report:
        """`namespace` has the program's globals."""
        if self._is_forked:
            return self.report_so_far()
        with self._alone():
            last = self._sample(namespace, False)
            if any(not it.holder and weight(it) >= MIB for it in last.findings):
                # The first census has disturbed the resident size.
                again = self._sample(namespace, True)
                last = last._replace(findings=again.findings, sizes=again.sizes)
            return self._report_with(last)

    def last_report(self, namespace: dict[str, Any]) -> Report:
        self._process = 0
        if self._is_forked and self._size() - self._first_size < LEAK_BYTES:
            return self._report([replace(it, is_alive=False) for it in self._tracks], self._samples)
        profile = Profile.of(self._block)
        if not self._is_forked:
            gc.collect()
        return self._report_with(self._sample(namespace, not self._is_forked), profile)

    def _report_with(self, last: unseen.Sample, profile: Profile | None = None) -> Report:
        tracks = follow(self._tracks, (Sighting(last.time, it) for it in last.findings))
        return self._report(tracks, [*self._samples, last], profile)

    def _report(
        self, tracks: list[Track], samples: list[unseen.Sample], profile: Profile | None = None
    ) -> Report:
        history, profile = self._block._history(), profile or Profile.of(self._block)
        watched = Span(self._start, samples[-1].time if samples else self._start)
        case = Case(
            watched,
            is_whole_run=True,
            module_calls=list(self._module_calls.values()),
            first_model_use=native.first_model_use(),
            is_worker=self._is_worker,
        )
        if self._is_forked:  # with no collection, what has no holder may be garbage
            tracks = [track for track in tracks if track.named.holder]
        groups, rest = whole_run.groups(tracks, samples, profile, case)
        report = Report.of("", groups, self._suppressions, history, profile, unseen=rest)
        return replace(report, _outcome="grew", _resident_growth=unseen.resident_growth(samples))

    def _size(self) -> int:
        """What no count of births stands for: all outside the pool, and in a forked child all."""
        tensors = self._live().total() if self._is_forked else 0
        return tensors + max(native.outside_pool() or 0, 0) - native.imported_bytes()

    def _has_grown(self, factor: float) -> bool:
        least = LEAK_BYTES if self._is_forked else LEAK_BYTES // 2
        return self._size() - self._first_size >= max(factor * self._last_growth, least)

    def _sample(self, namespace: dict[str, Any] | None, searches_heap: bool) -> unseen.Sample:
        now, outside_pool = native.birth_count(), native.outside_pool()
        outside_pool = outside_pool and outside_pool - native.imported_bytes()
        # Other threads may run meanwhile, and what they add is not for this census to explain.
        live, findings = self._live(), self._block._census(namespace, searches_heap)
        return unseen.Sample.of(now, findings, live & self._live(), outside_pool)

    def _live(self) -> Counter[str]:
        live = Counter({it: self._block.stats_on(it).live_bytes for it in self._block._devices()})
        # A forked child's count of kept bytes is mostly its parent's.
        return live - Counter({it: native.kept_bytes(it) for it in live if not self._is_forked})

    @contextlib.contextmanager
    def _alone(self) -> Iterator[bool]:
        """False in a forked child, and for a finalizer that runs in the middle of a census."""
        is_possible = self._process == os.getpid() and self._looking_thread != threading.get_ident()
        if not is_possible or not self._lock.acquire(timeout=LONGEST_WAIT):
            yield False
            return
        try:
            self._looking_thread = threading.get_ident()
            yield True
        finally:
            self._looking_thread = 0
            self._lock.release()

    def _look(self) -> None:
        with self._alone() as is_alone:
            if not is_alone:
                return
            if native.birth_count() == self._last_look and self._has_grown(1 + NOISE):
                native.count_a_birth()
            findings = self._take_census()
            if not self._is_forked:
                self._listen(findings, sys._current_frames().values())
        self._after()

    def _look_as_it_returns(self, function: str, roots: list[tuple[str, int, int]]) -> None:
        with self._alone() as is_alone:
            if not is_alone:
                return
            with self._allowance.spending():
                found = native.find_again(roots) if roots else {}
            variables = {name: found[name] for name, _, _ in roots if name in found}
            findings = self._take_census(variables, f"{function}()")
            self._listen(findings, filter(None, [sys._getframe().f_back]))
        self._after()

    def _schedule(self) -> None:
        spacing = WIDE_SPACING if self._allowance.is_spent else SPACING
        age = native.birth_count() - self._start
        native.schedule_census(self._start + int(age * spacing) + FIRST_BIRTHS)

    def _take_census(
        self, variables: dict[str, Any] | None = None, ending: str | None = None
    ) -> list[native.Finding]:
        """The `variables` are about to go, with the function that is `ending`."""
        with self._allowance.spending():
            self._is_worker |= torch.utils.data.get_worker_info() is not None
            self._last_growth = max(self._last_growth, self._size() - self._first_size)
            sample = self._sample(variables, False)
            self._schedule()
            uses, self._model_uses = self._model_uses, native.listen_for_model_use()

            def sighting(found: native.Finding) -> Sighting:
                goes = not found.holder or found.holder.name in (variables or ())
                return Sighting(
                    sample.time, found, self._model_uses > uses, ending if goes else None
                )

            self._tracks = follow(self._tracks, map(sighting, sample.findings))
            self._samples.append(sample)
            self._last_look = sample.time
        return sample.findings

    def _listen(self, findings: list[native.Finding], stacks: Iterable[FrameType]) -> None:
        """Asks for a last census as each function returns whose variables may hold a leak."""
        # A small variable may share members with a large one, which must be walked first.
        findings = sorted(findings, key=weight, reverse=True)
        held = [(found.holder.code, found) for found in findings if found.holder]
        holders = {code for code, _ in held}
        suspects = {code for code, it in held if it.count >= LEAK_PASSES or weight(it) >= MIB}
        for stack in stacks:
            wanted, has_met_main = holders, False
            for frame in calls.outermost_first(stack):
                if calls.is_module_call(frame):
                    self._time_module_call(calls.mark(frame))
                    break
                code, is_main = frame.f_code, not has_met_main and _is_scripts_function(frame)
                has_met_main |= is_main
                # A function that spans two censuses may hold memory that is no tensor's.
                is_wanted = id(code) in wanted or (is_main and frame.f_trace is not None)
                mark = calls.mark(frame) if is_wanted or is_main else None
                if mark and is_wanted:
                    own = (found.root_variable for owner, found in held if owner == id(code))
                    roots = [root for root in dict.fromkeys(own) if root]
                    mark.on_return.function = partial(self._look_as_it_returns, code.co_name, roots)
                    wanted = set() if self._allowance.is_spent else suspects
                # A worker's data set goes with its loop, though its own methods give it a name.
                worker = (
                    torch.utils.data.get_worker_info() if code is _worker_loop.__code__ else None
                )
                if worker and (mark := calls.mark(frame)):
                    roots = [("dataset", id(worker.dataset), id(type(worker.dataset)))]
                    mark.on_return.function = partial(self._look_as_it_returns, code.co_name, roots)

    def _time_module_call(self, mark: calls.Mark | None) -> None:
        if mark is None:
            return
        number, now = mark.number, native.birth_count()

        def extend() -> None:
            start = self._module_calls.get(number, (now,))[0]
            self._module_calls[number] = Span(start, native.birth_count())

        extend()
        mark.on_return.function = extend


def _is_scripts_function(frame: FrameType) -> bool:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return bool(is_function) and frame.f_globals.get("__name__") == "__main__"
