"""Decides what kept growing in a program that `torcharena run` watches."""

import contextlib
import gc
import inspect
import os
import re
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

from .._callbacks import calls
from .._callbacks.leaks import census_listeners
from .._loader.extension import native
from .._report import unseen
from .._report.growth import LEAK_STEPS, MIB, uncharged_bytes, weight
from .._report.model import Group, unseen_bytes
from .._report.peak import Profile
from .._report.remedies import remedy
from .._report.report import Report
from .._report.suppressions import Suppressions
from .._report.trends import Sighting, Span, Track, Trends, steady_growth

# Censuses are a quarter of the run apart, so a long run takes few.
FIRST_BIRTHS = 4
SPACING = 1.25
# Once they have taken this many seconds, and this share of the run, they are taken more rarely.
FREE_SECONDS = 1.0
MOST_SHARE = 0.02
WIDE_SPACING = 2
# A group that went when `main()` returned is listed if it was this large.
LEAST_GONE_BYTES = 4 * MIB
LONGEST_WAIT = 30


class Verdict:
    """Takes censuses as the program runs, since what `main()` leaks is gone once it returns."""

    def __init__(self, block: native.Arena, suppress: Iterable[str]) -> None:
        self._block = block
        self._suppressions = Suppressions(suppress)
        self._trends = Trends()
        self._outside_tensors: list[tuple[int, int]] = []
        self._unseen: list[unseen.Sample] = []
        self._module_calls: dict[int, Span] = {}
        self._lock, self._looking_thread = threading.Lock(), 0
        self._process = self._last_look = self._model_uses = 0
        self._started = self._seconds_spent = 0.0

    def start(self) -> None:
        self._process, self._started = os.getpid(), time.monotonic()
        census_listeners.append(self._look_if_affordable)
        native.schedule_census(native.birth_count() + FIRST_BIRTHS)
        self._model_uses = native.listen_for_model_use()

    def stop(self) -> None:
        self._process = 0
        census_listeners.remove(self._look_if_affordable)

    def look(self, namespace: dict[str, Any] | None = None) -> None:
        """For when an exception has ended the program, and its traceback holds the variables."""
        variables: dict[str, Any] = {}
        for frame, _ in traceback.walk_tb(sys.exc_info()[2]):
            is_ours = frame.f_globals.get("__package__") == __package__
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not is_ours:
                variables = {**frame.f_locals, **variables}
        with self._alone() as is_alone:
            if is_alone:
                self._take_census({**(namespace or {}), **variables}, "the program", variables)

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
        with self._alone():
            end, outside = native.birth_count(), native.outside_pool()
            findings = self._block._census(namespace, is_final)
            if not is_final and any(not it.holder and weight(it) >= MIB for it in findings):
                findings = self._block._census(namespace, True)
            trends = self._trends.then(Sighting(end, found, False) for found in findings)
            samples = self._outside_tensors + _sample(end, outside, findings)
            verdicts = trends.verdicts(end, list(self._module_calls.values()))
            groups = [group for verdict in verdicts if (group := _group(*verdict, end))]
            last = self._unseen_sample(end, findings)
            leaks = _unseen_leaks([*self._unseen, last], groups, profile)
        # A pile of sparse tensors is among both, and only the latter knows its bytes.
        measured = {(it.device, it.born, it.holder) for it in leaks}
        groups = [it for it in groups if (it.device, it.born, it.holder) not in measured] + leaks
        rest = last.sizes - Counter({it.device: it.total_bytes for it in leaks})
        report = Report.of(title, groups, self._suppressions, history, profile, unseen=rest)
        return replace(report, _outcome="grew", _resident_growth=steady_growth(samples))

    def _unseen_sample(self, now: int, findings: list[native.Finding]) -> unseen.Sample:
        charged = {it: self._block._stats(it)["live_bytes"] for it in self._block._devices()}
        return unseen.Sample(now, unseen_bytes(charged, findings), findings)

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

    def _is_over_budget(self) -> bool:
        allowed = FREE_SECONDS + MOST_SHARE * (time.monotonic() - self._started)
        return self._seconds_spent > allowed

    def _look_if_affordable(self) -> None:
        if self._is_over_budget() and native.birth_count() < WIDE_SPACING * self._last_look:
            return
        with self._alone() as is_alone:
            if is_alone:
                self._listen(self._take_census(None), sys._current_frames().values())

    def _look_as_it_returns(self, function: str, roots: list[tuple[str, int, int]]) -> None:
        with self._alone() as is_alone:
            if is_alone:
                began = time.thread_time()
                variables = native.find_again(roots) if roots else {}
                self._seconds_spent += time.thread_time() - began
                findings = self._take_census(variables, f"{function}()", variables)
                self._listen(findings, [sys._getframe(1)])

    def _take_census(
        self, namespace: dict[str, Any] | None, ending: str | None = None, its: Container[str] = ()
    ) -> list[native.Finding]:
        """`its` has the names of the variables that go with what is `ending`."""
        began, now, outside = time.thread_time(), native.birth_count(), native.outside_pool()
        findings = self._block._census(namespace, False)
        spacing = WIDE_SPACING if self._is_over_budget() else SPACING
        native.schedule_census(int(now * spacing) + FIRST_BIRTHS)
        uses, self._model_uses = self._model_uses, native.listen_for_model_use()

        def sighting(found: native.Finding) -> Sighting:
            goes = not found.holder or re.split(r"[.\[]", found.holder)[0] in its
            return Sighting(now, found, self._model_uses > uses, ending if goes else None)

        self._trends = self._trends.then(map(sighting, findings))
        self._outside_tensors += _sample(now, outside, findings)
        self._unseen.append(self._unseen_sample(now, findings))
        self._last_look = now
        self._seconds_spent += time.thread_time() - began
        return findings

    def _listen(self, findings: list[native.Finding], stacks: Iterable[FrameType]) -> None:
        """Asks for a last census as each function returns whose variables may hold a leak."""
        holders = {it.root_code for it in findings}
        suspects = {it.root_code for it in findings if it.count >= LEAK_STEPS or weight(it) >= MIB}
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
                    own = {it.root_variable for it in findings if it.root_code == id(code)}
                    roots = [root for root in own if root]
                    mark.on_return = partial(self._look_as_it_returns, code.co_name, roots)
                    wanted = set() if self._is_over_budget() else suspects

    def _time_module_call(self, mark: calls.Mark | None) -> None:
        if mark is None:
            return
        number, now = mark.number, native.birth_count()

        def extend() -> None:
            start = self._module_calls.get(number, (now,))[0]
            self._module_calls[number] = Span(start, native.birth_count())

        extend()
        mark.on_return = extend


def _is_scripts_function(frame: FrameType) -> bool:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return bool(is_function) and frame.f_globals.get("__name__") == "__main__"


def _sample(now: int, outside: int | None, findings: list[native.Finding]) -> list[tuple[int, int]]:
    return [] if outside is None else [(now, outside - uncharged_bytes(findings))]


def _unseen_leaks(
    samples: list[unseen.Sample], groups: list[Group], profile: Profile | None
) -> list[Group]:
    leaks = []
    for device in {device for sample in samples for device in sample.sizes}:
        if not (last := unseen.last_of_growth(device, samples)):
            continue
        # A leak of graphs also holds saved tensors that a census cannot read.
        known = sum(it.total_bytes for it in groups if it.kind == "leak" and it.device == device)
        size = last.sizes[device]
        if size > known and (leak := unseen.leak(device, size, last.findings)):
            if profile and not leak.born:
                born, count = unseen.origin(device, last, profile)
                leak = replace(leak, born=born, count=count)
            leaks.append(leak)
    return leaks


def _group(track: Track, is_leak: bool, end: int) -> Group | None:
    named = track.named
    lasted = track.was_seen_to_the_end and track.sightings[-1].time == end
    if not (is_leak or track.is_alive or (lasted and weight(track.found) >= LEAST_GONE_BYTES)):
        return None
    holder = track.found.holder
    if not track.is_alive:
        holder = named.holder or f"<a variable of {track.sightings[-1].goes_with}>"
    return replace(
        Group.of(track.found, "leak" if is_leak else "state" if named.is_state else "live"),
        holder=holder,
        remedy=remedy(named, swells=track.swells) if is_leak else None,
        is_lower_bound=bool(track.found.unmeasured)
        or not (track.is_alive or track.was_seen_to_the_end),
    )
