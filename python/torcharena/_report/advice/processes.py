"""Changes to a job as a whole."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._lines import Line
from ..job import Job, memory_flag
from ..thresholds import COPIED_ANYWAY
from .lives import Trace, main_line, peak_of
from .model import Advice
from .tensors import LOADED_TWICE, SAME


class Worker(NamedTuple):
    """A `DataLoader`'s worker, at the job's peak."""

    started: Line | None
    own_bytes: int
    copied_bytes: int
    has_leaks: bool


def for_workers(workers: Sequence[Worker]) -> Iterator[Advice]:
    # With one worker, the pages that its parent has written look like its own copies.
    if len(workers) < 2:
        return
    line = next((worker.started for worker in workers if worker.started), None)
    copied = sum(max(worker.copied_bytes - COPIED_ANYWAY, 0) for worker in workers)
    text = (
        "Workers copy their parent's memory as they read its Python objects. That is no leak, and "
        "stops at one copy each. Keep the data set's entries in a NumPy array or a tensor, not in "
        f"a list or a dict. {SAME}"
    )
    yield Advice("copy_on_read", text, line, copied, False)
    # Fewer workers would each cache more.
    if not any(worker.has_leaks for worker in workers):
        fewer = len(workers) - len(workers) // 2
        saving = sum(worker.own_bytes for worker in workers) * fewer // len(workers)
        text = (
            f"Halve num_workers: {len(workers)} workers each have memory of their own. A lower "
            "prefetch_factor frees batches in /dev/shm besides. Results change only if the workers "
            "draw random numbers."
        )
        yield Advice("fewer_workers", text, line, saving, False)


def for_mapped_weights(trace: Trace, job: Job) -> Iterator[Advice]:
    """A file of the weights' own size that is mapped beside them was being copied into them."""
    weights = trace.of_role("parameter")
    size, mapped = peak_of(weights), sum(job.mapped_files.values())
    if trace.device == "cpu" and 0.8 * size <= mapped <= 1.1 * size:
        yield Advice("loaded_twice", LOADED_TWICE, main_line(weights), min(size, mapped), False)


def for_memory_limit(job: Job) -> Advice:
    text = (
        f"Run it with torcharena run --memory {memory_flag(job.least_memory_bytes)} or more, which "
        f"moves tensors to disk. The more you give it, the faster it is. {SAME}"
    )
    return Advice("memory_limit", text, None, job.peak_bytes - job.least_memory_bytes, False)
