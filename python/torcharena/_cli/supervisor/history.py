"""What is remembered of a job, in bounded space however long it runs."""

from ..._report.thresholds import EXIT_MARGIN, MOST_ENDED, MOST_MOMENTS
from .process import Process
from .sampler import Sample


def _total(sample: Sample | None) -> int:
    return sample.total if sample else 0


class History:
    def __init__(self) -> None:
        # The highest sample of each interval of time, by the interval's number.
        self._samples: dict[int, Sample] = {}
        self._interval = 0.02
        self.ended: list[Process] = []
        self._running_peak: Sample | None = None
        self._exiting_peak: Sample | None = None
        # The most that the job has had beside the tensors and data files, which can move.
        self.floor = 0

    @property
    def samples(self) -> list[Sample]:
        return list(self._samples.values())

    @property
    def peak(self) -> Sample | None:
        """The program's tensors are gone as it exits, so a sample from then explains little."""
        running, exiting = self._running_peak, self._exiting_peak
        return exiting if exiting and exiting.total > EXIT_MARGIN * _total(running) else running

    @property
    def peak_before_exit(self) -> int | None:
        return None if self.peak is self._running_peak else _total(self._running_peak)

    def add(self, sample: Sample, is_exiting: bool = False) -> None:
        if is_exiting:
            self._exiting_peak = max(sample, self._exiting_peak, key=_total)
        else:
            self._running_peak = max(self._running_peak, sample, key=_total)
        in_data_files = min(sum(sample.data_files.values()), sample.file_bytes)
        self.floor = max(self.floor, sample.total - sample.parts["tensors"] - in_data_files)
        self._place(sample)
        if len(self._samples) > MOST_MOMENTS:
            earlier, self._samples, self._interval = self.samples, {}, 2 * self._interval
            for it in earlier:
                self._place(it)

    def retire(self, process: Process) -> None:
        """Of those with one name, such as each epoch's first worker, one keeps its details."""
        # Until it is waited for, an ended process is found again and again.
        if not process.readings and not process.bulletin:
            return
        process.gauges = None
        namesakes = [it for it in self.ended if it.bulletin and it.name == process.name]
        if process.bulletin and namesakes:
            for lesser in sorted([process, *namesakes], key=self._interest)[:-1]:
                assert lesser.bulletin
                lesser.bulletin = lesser.bulletin._replace(packed_details=b"")
        self.ended.append(process)
        if len(self.ended) > MOST_ENDED:
            self.ended.remove(min(self.ended, key=self._rank))

    def _place(self, sample: Sample) -> None:
        number = int(sample.seconds / self._interval)
        if number not in self._samples or sample.total > self._samples[number].total:
            self._samples[number] = sample

    @staticmethod
    def _interest(process: Process) -> tuple[bool, bool, int]:
        it = process.bulletin
        return (bool(it.packed_details), it.has_leaks, it.tensor_peak) if it else (False, False, 0)

    def _rank(self, process: Process) -> tuple[bool, bool, int]:
        was_at_peak = self.peak is not None and process.pid in self.peak.processes
        return all(self._interest(process)[:2]), was_at_peak, process.own_bytes
