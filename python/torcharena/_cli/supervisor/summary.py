"""Puts the job's samples and its processes' bulletins together into one report."""

import os
import signal
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ... import _native as native
from ..._lines import rank
from ..._report import advice
from ..._report.advice import Advice, Trace, processes, tensors
from ..._report.job import PARTS, Job, Moment, Paging, ProcessRow
from ..._report.model import Contents
from ..._report.report import Report
from ..._report.thresholds import LEAK_BYTES, LIBRARY_VARIATION, MIB, PAGING_SLACK
from ..link import Details
from .history import History
from .process import Process
from .sampler import Sample

# Each after its pid.
Traces = Sequence[tuple[int, Trace]]


class Summary:
    def __init__(
        self, history: History, living: Sequence[Process], code: int, limit: int | None
    ) -> None:
        """The main process is the first of the `living`, even once it has ended with `code`."""
        self._history, self._has_failed, self._limit = history, code != 0, limit
        self._killed_by = -code if code < 0 else None
        self._main, self._all = living[0], [*living, *history.ended]
        self._by_pid = {process.pid: process for process in self._all}
        self._bulletins = [process.bulletin for process in self._all if process.bulletin]
        self._weight_files = {file for it in self._bulletins for file in it.weight_files}

    def report(self, file: str) -> Report:
        details: list[Details] = []
        traces: list[tuple[int, Trace]] = []
        for process in self._all:
            if (it := process.bulletin) and it.packed_details:
                details.append(it.details())
                # Pools end their workers without a last word too, but that fails no job.
                is_cut_short = it.has_run_out or (self._has_failed and not it.is_final)
                facts = [] if it.is_worker else details[-1].traces
                traces += ((process.pid, Trace.of(trace, is_cut_short)) for trace in facts)
        job = self._job(traces)
        has_main = bool(self._main.bulletin)
        main = details[0].contents if has_main else Report.of("", [])
        contents = [it.contents for it in details]
        groups = [group for it in contents for group in it.groups]
        hidden = tuple(group for it in contents for group in it._hidden)
        unseen = sum((Counter(dict(it._unseen)) for it in contents), Counter[str]())
        return Report(
            title=f"torcharena: the memory of {os.path.basename(file)}",
            groups=tuple(sorted(groups, key=lambda it: (-it.total_bytes, -it.graph_nodes))),
            suppressed=len(hidden),
            timeline=main.timeline,
            arenas=main.arenas,
            rank=main.rank if has_main else rank(),
            advice=advice.largest_first(self._advice(job, traces)),
            _profiles=tuple(profile for it in contents for profile in it._profiles),
            _outcome="grew",
            _hidden=hidden,
            _unseen=tuple(sorted(unseen.items())),
            _resident_growth=_resident_growth(contents),
            _job=job,
            _arrays=tuple(row for it in details for row in it.arrays),
        )

    def _job(self, traces: Traces) -> Job:
        peak = self._history.peak or Sample(0, Counter(), 0, {}, 0, {}, {})
        needs = Counter({pid: it.operator_bytes() for pid, it in traces if it.device == "cpu"})
        together = (sum(needs[pid] for pid in it.processes) for it in self._history.samples)
        operators = max([*needs.values(), *together], default=0)
        libraries = peak.file_bytes - sum(self._data_files(peak).values())
        slack = PAGING_SLACK + round(libraries * LIBRARY_VARIATION)
        least = native.least_limit(self._history.floor + operators + slack)
        is_whole = not any(trace.is_cut_short for _, trace in traces)
        least = min(least, native.least_limit(peak.total)) if is_whole else least
        paging = max(
            (it.paging for it in self._bulletins),
            key=lambda it: (it.moved_bytes, it.read_bytes, it.limit_bytes or 0),
            default=Paging(self._limit),
        )
        files = sorted(self._data_files(peak).items(), key=lambda file: -file[1])
        lost = (it.bulletin for it in self._history.ended if it.bulletin)
        return Job(
            parts=self._parts(peak),
            reclaimable_bytes=peak.file_bytes,
            mapped_files={path: size for path, size in files if path not in self._weight_files},
            processes=tuple(
                ProcessRow(it.pid, self._name(it.pid), it.peak_bytes, it.own_bytes, it.copied_bytes)
                for it in self._all
                if it is self._main or it.bulletin or it.own_bytes
            ),
            least_memory_bytes=-(-least // MIB) * MIB,
            timeline=tuple(map(self._moment, self._history.samples)),
            paging=paging,
            killed_by=self._killed_by,
            has_failed=self._has_failed,
            lost_process=next((it.name for it in lost if self._has_failed and it.is_lost), None),
            peak_before_exit_bytes=self._history.peak_before_exit,
        )

    def _name(self, pid: int) -> str:
        if pid == self._main.pid:
            return "main"
        return self._by_pid[pid].name if pid in self._by_pid else "other processes"

    def _data_files(self, sample: Sample) -> dict[str, int]:
        """They were surveyed a little earlier, and may have shrunk since."""
        surveyed = sum(sample.data_files.values())
        scale = min(sample.file_bytes / (surveyed or 1), 1)
        return {path: int(size * scale) for path, size in sample.data_files.items() if size}

    def _parts(self, sample: Sample) -> Mapping[str, int]:
        parts = {kind: sample.parts.get(kind, 0) for kind in PARTS}

        def move(size: int, source: str, target: str) -> None:
            parts[source] -= size
            parts[target] += size

        files = self._data_files(sample)
        weights = sum(size for path, size in files.items() if path in self._weight_files)
        move(sum(files.values()), "libraries", "mapped_files")
        move(min(max(weights, sample.paged), parts["mapped_files"]), "mapped_files", "tensors")
        for pid, size in sample.unclaimed.items():
            if pid in self._by_pid and self._by_pid[pid].bulletin:
                move(size, "other", "libraries")
        return parts

    def _moment(self, sample: Sample) -> Moment:
        by_name = Counter[str]()
        for pid, (size, _) in sample.processes.items():
            by_name[self._name(pid)] += size
        return Moment(round(sample.seconds, 3), self._parts(sample), by_name)

    def _advice(self, job: Job, traces: Traces) -> Iterator[Advice]:
        is_cut_short = self._killed_by == signal.SIGKILL or any(it.is_cut_short for _, it in traces)
        was_refused = any(it.has_run_out for it in self._bulletins)
        held = job.peak_bytes - job.reclaimable_bytes
        # Ranks get the same advice, and each saves its own.
        merged: dict[tuple[object, ...], Advice] = {}
        at_peak = self._history.peak.processes if self._history.peak else {}
        for pid, trace in traces:
            # Processes that came one after another do not add up.
            if pid not in at_peak and trace.device == "cpu" and not trace.is_cut_short:
                continue
            for it in (*tensors.for_trace(trace), *processes.for_mapped_weights(trace, job)):
                if advice.is_worthwhile(it, trace.peak):
                    key = it.kind, it.line, it.device
                    before = merged[key].saves_bytes if key in merged else 0
                    merged[key] = replace(it, saves_bytes=before + it.saves_bytes)
        for it in merged.values():
            if it.device != "cpu" or was_refused or job.paging.moved_bytes:
                yield it
                continue
            # The peak cannot fall below what the job has had beside its tensors.
            saving = min(it.saves_bytes, job.peak_bytes - self._history.floor)
            if advice.is_worthwhile(capped := replace(it, saves_bytes=saving), held):
                yield capped
        whole = list(processes.for_workers(list(self._workers())))
        if not job.paging.limit_bytes and not was_refused and is_cut_short:
            whole.append(processes.for_memory_limit(job))
        yield from (it for it in whole if advice.is_worthwhile(it, held))

    def _workers(self) -> Iterator[processes.Worker]:
        for pid, sizes in self._history.peak.processes.items() if self._history.peak else ():
            it = self._by_pid[pid].bulletin if pid in self._by_pid else None
            if it and it.is_worker:
                yield processes.Worker(it.started, *sizes, it.has_leaks)


def _resident_growth(contents: Sequence[Contents]) -> int | None:
    growth = sum(it._resident_growth or 0 for it in contents)
    return growth if growth >= LEAK_BYTES else None
